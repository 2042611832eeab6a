"""Starts, watches and stops the workers of a job: the dpt-launch command."""

__all__: list[str] = []
