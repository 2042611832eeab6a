"""How large an ONNX model may be. docs/onnx-import.md lists the same."""

MOST_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MOST_NAMES = 500_000
"""Of nodes and of values, once functions are written out."""
MOST_NESTING = 16
MOST_NAME_LENGTH = 4096
MOST_STEPS = 100_000
"""Of a Loop, and the length of a sequence of tensors."""
MOST_TAPS = 4096
"""The elements of a pooling window that no kernel of dpt's covers."""
MOST_KNOWN = 2**16
"""A constant of more elements is a tensor, and so cannot give sizes or axes."""
MOST_SIZE_TERMS = 2000
"""In the formula of one size that varies."""
