"""The ops. Each file declares its primitives beside the functions that users call."""
