"""Runs the snippets of snippets.txt, in which `dpt` stands for dpt, Paddle or PyTorch.

To record: `python -m tests.habits.snippets paddle`, or `torch`, with that framework installed.
"""

import ast
import copy
import importlib
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("snippets.txt")
ERROR = "error"


def read():
    """The file's paragraphs: a comment as it is, and a snippet as a dict of its fields."""
    for paragraph in FILE.read_text().strip().split("\n\n"):
        lines = paragraph.splitlines()
        code = [line[4:] for line in lines if line.startswith((">>> ", "... "))]
        fields = (line.split(": ", 1) for line in lines[len(code) :])
        yield {"code": "\n".join(code), **dict(fields)} if code else paragraph


def written(paragraph):
    if isinstance(paragraph, str):
        return paragraph
    fields = [key for key in ("paddle", "torch", "dpt", "manual") if key in paragraph]
    code = ">>> " + paragraph["code"].replace("\n", "\n... ")
    return "\n".join([code, *(f"{key}: {paragraph[key]}" for key in fields)])


def rename(torch):
    """Give PyTorch dpt's names but not its meanings, as someone who ports in haste assumes."""
    nn = torch.nn
    torch.to_tensor, torch.seed, torch.grad = torch.tensor, torch.manual_seed, torch.autograd.grad
    torch.io, nn.Layer, nn.LayerList = torch.utils.data, nn.Module, nn.ModuleList
    for name in ("BatchNorm1", "Conv2", "MaxPool2", "AvgPool2", "AdaptiveAvgPool2"):
        setattr(nn, f"{name}D", getattr(nn, f"{name}d"))
    nn.Module.set_state_dict = nn.Module.load_state_dict
    torch.optim.Momentum, torch.optim.RMSProp = torch.optim.SGD, torch.optim.RMSprop
    torch.optim.Optimizer.clear_grad = torch.optim.Optimizer.zero_grad
    torch.Tensor.astype = lambda x, dtype: x.to(getattr(torch, dtype))
    torch.Tensor.stop_gradient = property(
        lambda x: not x.requires_grad, lambda x, stop: x.requires_grad_(not stop)
    )


def given_names(dpt):
    """What every snippet starts with."""
    nn, is_torch = dpt.nn, dpt.__name__ == "torch"

    def T(elements, dtype=None, grad=False):
        x = dpt.to_tensor(elements, dtype=getattr(dpt, dtype) if dtype else None)
        x.stop_gradient = not grad
        return x

    def linear():
        """Its weight is symmetric, and so means the same in PyTorch."""
        layer = nn.Linear(2, 2)
        layer.set_state_dict({"weight": T([[1.0, 2.0], [2.0, 3.0]]), "bias": T([0.5, -0.5])})
        return layer

    def make(name, layer, rate, **options):
        if is_torch:
            return getattr(dpt.optim, name)(layer.parameters(), rate, **options)
        return getattr(dpt.optimizer, name)(rate, parameters=layer.parameters(), **options)

    def train(layer, optimizer):
        for _ in range(2):
            (layer(T([[1.0, -0.25]])) ** 2).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return layer.bias

    def samples(sample, count=3):
        methods = {"__len__": lambda _: count, "__getitem__": lambda _, index: sample(index)}
        return type("Samples", (dpt.io.Dataset,), methods)()

    def repeats(seed, draw):
        first, second = ((seed(1), draw().tolist())[1] for _ in range(2))
        return first == second

    return {
        **{helper.__name__: helper for helper in (T, linear, make, train, samples, repeats)},
        "dpt": dpt,
        "nn": nn,
        "F": nn.functional,
        "io": dpt.io,
        "np": np,
        "copy": copy,
        "pickle": pickle,
        "nan": np.nan,
        "inf": np.inf,
        "lr": None if is_torch else dpt.optimizer.lr,
        "SGD": lambda *given, **options: make("SGD", *given, **options),
        "rates": lambda schedule: [(schedule(), schedule.step())[0] for _ in range(5)],
        "x": T([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
        "z": dpt.zeros([2, 3]),
        "ones": dpt.ones([2, 2]),
        "v": T([3.0, 1.0, 2.0]),
        "w": T([1.0, 2.0, 3.0], grad=True),
        "i": T([7, -7, 2]),
        "b": T([True, False, True]),
    }


def shown(value):
    if isinstance(value, np.ndarray | np.generic):
        return f"np.{value.dtype}({shown(value.tolist())})"
    if hasattr(value, "detach"):
        return shown(value.detach().numpy()).removeprefix("np.")
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value))}]"
    if callable(value):
        return "a method"
    return f"{value + 0:.6g}" if isinstance(value, float) else str(value)


def outcome(code, framework):
    """The value of the last statement, as text."""
    statements = ast.parse(code)
    last = ast.Expression(statements.body.pop().value)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        names = {**given_names(framework), "path": f"{folder}/saved"}
        try:
            exec(compile(statements, "<snippet>", "exec"), names)
            return shown(eval(compile(last, "<snippet>", "eval"), names))
        except Exception:
            return ERROR
        finally:
            names.clear()  # a lost write warns when its copy goes


def record(name):
    framework, paragraphs = importlib.import_module(name), list(read())
    if name == "torch":
        rename(framework)
    for paragraph in paragraphs:
        if isinstance(paragraph, dict):
            paragraph[name] = outcome(paragraph["code"], framework)
    FILE.write_text("\n\n".join(map(written, paragraphs)) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
