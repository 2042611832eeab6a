"""Adds the cases that the recorded files lack: `python -m tests.optimizer.record`, with Paddle."""

import json
from pathlib import Path

import paddle

from tests.optimizer import cases, schedules, tables


def complete(file, names, result_of):
    path = Path(__file__).with_name(file)
    found = json.loads(path.read_text())
    found |= {name: result_of(name) for name in names if name not in found}
    lines = (f" {json.dumps(name)}: {json.dumps(result)}" for name, result in found.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def rates(name):
    return schedules.rates(schedules.SCHEDULES[name](paddle.optimizer.lr))


paddle.set_default_dtype("float64")
complete("paddle_weights.json", cases.CASES, lambda name: cases.eager(paddle, name))
dense = [name for name in tables.CASES if name != "lazy_adam"]
complete("paddle_tables.json", dense, lambda name: tables.train(paddle, name))
complete("paddle_rates.json", schedules.SCHEDULES, rates)
