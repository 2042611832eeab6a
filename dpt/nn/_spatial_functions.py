"""Names on their way into the package's own list."""

__all__: list[str] = []
