"""Convolution and pooling, with their gradients."""
