"""Passes that turn a whole-batch Program into one worker's plan. `pipeline` lists them in order."""
