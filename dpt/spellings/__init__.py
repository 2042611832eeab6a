"""Errors that answer a spelling of PyTorch's or Paddle's with dpt's own."""
