"""A job from its start to its end."""
