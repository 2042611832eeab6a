"""The profiler, the search for a NaN, and the hooks that a check of equivalence uses."""
