"""Looks at what a step was compiled to."""

from dpt.runtime.driver import compiled, current_workers


def step_of(function):
    """That of a decorated function's latest call."""
    return function._traces.latest.step


def plan_of(step):
    """This worker's, for a Step or for a decorated function's latest call."""
    return compiled(current_workers(), step_of(step) if callable(step) else step)[0].plan
