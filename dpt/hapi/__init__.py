"""The high-level API: `dpt.Model` and `dpt.summary`. It uses only dpt's public names."""
