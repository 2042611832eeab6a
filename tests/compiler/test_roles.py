"""The compiler follows roles and sequence numbers. Messages and source lines decide nothing."""

import dataclasses
import random

import numpy as np
import pytest

import dpt
from collectives.group import LoneGroup
from dpt import nn
from dpt.ir.program import Program
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE
from dpt.nn import functional as F
from dpt.ops.checks import BLANK_NOTE, REQUIRE, TEXT
from dpt.runtime.execution.plan import compile_step
from dpt.tensor.device import HOST
from dpt.tensor.dispatch import apply
from tests import plans
from tests.compiler import cases

X = np.random.default_rng(0).normal(size=(6, 6)).astype("float32")
HALF = dpt.static.BuildStrategy(gradient_dtype="float16")
WORDINGS = ["", "train.py:1", "the optimizer", "a step", "{}", f"op: {TEXT}"]


def plan_for_three(step):
    options = dataclasses.replace(step.options, bitwise_shards=3)
    return compile_step(dataclasses.replace(step, options=options), LoneGroup(), HOST)


def scrambled(step, choose):
    def reworded(operation):
        attrs = {k: choose(WORDINGS) if k == "message" else x for k, x in operation.attrs.items()}
        return operation.replace(source=choose(WORDINGS), attrs=attrs)

    return dataclasses.replace(step, program=Program(map(reworded, step.program)))


def outline(program):
    """All of it but the text for people."""
    return [
        (
            operation.type,
            repr((operation.inputs, operation.outputs)),
            {
                key: outline(item) if isinstance(item, Program) else repr(item)
                for key, item in operation.attrs.items()
                if key not in ("message", "cause", "causes")
            },
        )
        for operation in program
    ]


def with_a_penalty_and_a_note(decorate):
    """Two sums over one shape, of which one is sharded, and a check like a custom op's."""
    weight = dpt.to_tensor(X, stop_gradient=False)
    optimizer = dpt.optimizer.SGD(0.1, [weight])

    @decorate
    def step(x, labels):
        y = x @ weight
        apply(REQUIRE, (y * 0).sum(), dpt.to_tensor([True]), apply(BLANK_NOTE), message=TEXT)
        loss = (y * y).sum()
        penalty = (weight * weight).sum()
        optimizer.minimize(loss + penalty + F.cross_entropy(y, labels))

    step(X, np.arange(6))


@pytest.mark.parametrize("model", [*cases.MODELS, with_a_penalty_and_a_note])
def test_scrambled_lines_and_messages_give_the_same_plan(model):
    made = []

    def decorate(function):
        made.append(dpt.data_parallel(function, build_strategy=HALF))
        return made[-1]

    model(decorate) if callable(model) else cases.train(cases.MODELS[model], decorate, rows=[7])
    step = plans.step_of(made[0])
    expected = outline(plan_for_three(step).program)
    for choose in [lambda _: "one.py:1", lambda _: TEXT, random.Random(0).choice]:
        assert outline(plan_for_three(scrambled(step, choose)).program) == expected


def test_sums_on_one_line_keep_their_own_gradients():
    weight = dpt.to_tensor(X, stop_gradient=False)
    optimizer = dpt.optimizer.SGD(0.1, [weight])
    step = dpt.data_parallel(
        lambda x: optimizer.minimize((x @ weight).exp().sum() + weight.exp().sum()) and None
    )
    step(X)
    assert not plan_for_three(plans.step_of(step)).program.of(ALL_GATHER)


def test_the_digest_covers_roles_and_sequence_numbers_but_no_lines():
    made = []
    with_a_penalty_and_a_note(lambda f: made.append(dpt.data_parallel(f)) or made[0])
    step = plans.step_of(made[0])

    def digest(**changes):
        program = Program(operation.replace(**changes) for operation in step.program)
        return dataclasses.replace(step, program=program).digest

    assert digest(source="other.py:1") == step.digest != digest(sequence_number=1)
    for value in step.program.producers():
        value.mark(None)
    assert digest() != step.digest


def norm(parameters):
    return sum((x.grad * x.grad).sum() for x in parameters).sqrt()


def norm_first(loss, parameters, optimizer):
    loss.backward()
    total = norm(parameters)
    optimizer.step()
    return total


def clipped_by_hand(loss, parameters, optimizer):
    loss.backward()
    scale = 1 / norm(parameters)
    for x in parameters:
        x.grad = x.grad * scale
    optimizer.step()


def halved_then_measured(loss, parameters, optimizer):
    loss.backward()
    return sum((x.grad / 2).abs().sum() for x in parameters)


def with_a_penalty(loss, parameters, optimizer):
    (loss + sum((x * x).sum() for x in parameters)).backward()
    optimizer.step()


def left_for_later(loss, parameters, optimizer):
    loss.backward()


@pytest.mark.parametrize(
    "use", [norm_first, clipped_by_hand, halved_then_measured, with_a_penalty, left_for_later]
)
@pytest.mark.parametrize("is_compiled", [True, False])
def test_gradients_and_nothing_else_travel_in_16_bits(use, is_compiled):
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1D(5), nn.Linear(5, 4), nn.LayerNorm(4))
    parameters = [x for x in model.parameters() if x.trainable]
    optimizer = dpt.optimizer.SGD(0.1, parameters)
    step = dpt.data_parallel(
        lambda x, labels: use(F.cross_entropy(model(x), labels), parameters, optimizer),
        build_strategy=HALF,
        exec_strategy=dpt.static.ExecutionStrategy(use_compiled_plan=is_compiled),
    )
    for call in range(2):  # the second call adds to the first one's gradients
        step(X, np.arange(6) % 4)
        reducers = plan_for_three(plans.step_of(step)).program.of(ALL_REDUCE)
        narrow = [x for bucket in reducers for x in bucket.outputs if x.dtype == "float16"]
        copies = 2 if use is halved_then_measured and not call else 1  # the halves, and the whole
        assert sum(np.prod(x.shape) for x in narrow) == copies * sum(x.size for x in parameters)
