"""Where the time of steps goes, for `dpt-launch --profile`."""
