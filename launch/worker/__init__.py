"""Code that runs beside or inside a worker."""
