"""The tuned kernels, as eager code uses them."""
