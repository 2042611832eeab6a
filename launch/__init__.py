"""The dpt-launch command, which starts, watches and stops the workers of a job."""

__all__: list[str] = []
