"""Schedules to try. paddle_rates.json holds `rates` of each, made with PaddlePaddle 2.6.2."""

SCHEDULES = {
    "step": lambda lr: lr.StepDecay(0.5, 3),
    "resumed": lambda lr: lr.StepDecay(0.5, 3, 0.5, 4),
    "multi_step": lambda lr: lr.MultiStepDecay(0.5, [2, 5]),
    "exponential": lambda lr: lr.ExponentialDecay(0.5, 0.8),
    "natural_exp": lambda lr: lr.NaturalExpDecay(0.5, 0.3),
    "inverse_time": lambda lr: lr.InverseTimeDecay(0.5, 0.3),
    "polynomial": lambda lr: lr.PolynomialDecay(0.5, 6),
    "cycle": lambda lr: lr.PolynomialDecay(0.5, 4, 0.1, 2.0, True),
    "piecewise": lambda lr: lr.PiecewiseDecay([2, 5], [1, 0.5, 0.1]),
    "cosine": lambda lr: lr.CosineAnnealingDecay(0.5, 4, 0.1),
    "warmup": lambda lr: lr.LinearWarmup(0.4, 3, 0, 0.5),
    "warmup_cosine": lambda lr: lr.LinearWarmup(lr.CosineAnnealingDecay(0.5, 6), 3, 0.1, 0.5),
    "noam": lambda lr: lr.NoamDecay(16, 4),
    "lambda": lambda lr: lr.LambdaDecay(0.5, lambda epoch: 1 / (1 + epoch**2)),
    "multiplicative": lambda lr: lr.MultiplicativeDecay(0.5, lambda epoch: 1 - 0.5 / epoch),
    "linear": lambda lr: lr.LinearLR(0.5, 6, 0.25, 0.75),
    "one_cycle": lambda lr: lr.OneCycleLR(0.5, 12),
    "three_phases": lambda lr: lr.OneCycleLR(0.5, 13, 10, 0.01, 0.25, "linear", True),
    "cyclic": lambda lr: lr.CyclicLR(0.1, 0.5, 2, 3, "triangular2"),
    "cyclic_exp": lambda lr: lr.CyclicLR(0.1, 0.5, 3, mode="exp_range", exp_gamma=0.9),
    "cyclic_own": lambda lr: lr.CyclicLR(0.1, 0.5, 2, scale_fn=lambda cycle: 1 / cycle),
    "restarts": lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 5),
    "longer_restarts": lambda lr: lr.CosineAnnealingWarmRestarts(0.5, 3, 2, 0.1),
    "plateau": lambda lr: lr.ReduceOnPlateau(0.5, patience=1, threshold=0.2, cooldown=1),
    "plateau_max": lambda lr: lr.ReduceOnPlateau(0.5, "max", 0.5, 0, 1.5, "abs", min_lr=0.01),
}
METRICS = [5.0, 4.5, 3.0, 4.0, 6.0, 7.0, 2.9, 2.8, 9.0, 1.0, 1.0, 1.0]


def rates(schedule, metrics=METRICS):
    seen = []
    for metric in metrics:
        seen.append(schedule())
        schedule.step(*[metric] * hasattr(schedule, "patience"))
    return seen
