"""Metrics whose values are recorded from Paddle 2.6. To record them again, with its Python:

python tests/metric/cases.py
"""

import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("paddle_metrics.json")

_rng = np.random.RandomState(0)
SCORES, CLASSES = _rng.randn(41, 3, 5).astype("float32"), _rng.randint(0, 5, (41, 3, 1))
CHANCES = np.float32([0, 0.5, 0.5, 1, 0.1, 0.7, *_rng.rand(35)])[:, None]
OUTCOMES = np.int64([0, 1, 0, 1, 1, 0, *(_rng.rand(35) < CHANCES[6:, 0])])[:, None]
BOTH = np.hstack([1 - CHANCES, CHANCES])

# The class, its options, and its inputs.
CASES = {
    "accuracy": ("Accuracy", {}, SCORES[:, 0], CLASSES[:, 0, 0]),
    "top": ("Accuracy", {"topk": (1, 3, 9), "name": "hits"}, SCORES[:, 0], CLASSES[:, 0]),
    "tokens": ("Accuracy", {"topk": (2,)}, SCORES, CLASSES),
    "one-hot": ("Accuracy", {}, SCORES[:, 1], np.eye(5, dtype="float32")[CLASSES[:, 1, 0]]),
    "precision": ("Precision", {}, CHANCES, OUTCOMES),
    "recall": ("Recall", {}, CHANCES[:, 0], OUTCOMES),
    "auc": ("Auc", {}, BOTH, OUTCOMES),
    "coarse": ("Auc", {"num_thresholds": 10}, BOTH, OUTCOMES),
}


def history(library, name, decorate=lambda compute: compute):
    """The metric's name, and its value before any batch and after each of three uneven ones."""
    kind, options, *inputs = CASES[name]
    metric = getattr(library.metric, kind)(**options)
    compute = decorate(getattr(library.metric, kind)(**options).compute)
    values = [metric.name(), metric.accumulate()]
    for rows in slice(20), slice(20, 40), slice(40, None):
        results = compute(*(library.to_tensor(x[rows]) for x in inputs))
        returned = metric.update(*results if isinstance(results, tuple) else [results])
        values += [returned, metric.accumulate()]
    return values


if __name__ == "__main__":
    import paddle

    lines = [f'"{name}": {json.dumps(history(paddle, name))}' for name in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
