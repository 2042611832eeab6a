"""A step: a whole-batch program with concrete shapes, and the state that it works on."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program, Value, describe
from dpt.ir.roles import Role
from dpt.ir.structural import FEED, LOAD, STORE
from dpt.ir.templates import Template
from dpt.ir.varying import Derivation, Stencil
from dpt.runtime.feeds import Feed, ShardedBatch, full_digest
from dpt.runtime.row_shards import is_worth_sharding
from dpt.runtime.strategies import Options
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Parameter, Tensor

WHOLE_FEEDS = ""
"""In `presplit`, in place of a name: how to split the feeds that every worker has whole."""

_LEAST_SHARED_ELEMENTS = 4096


@dataclass(eq=False)
class Step:
    program: Program
    state: dict[str, Storage]
    presplit: dict[str, Sharded]
    """The feeds that arrive in shards."""
    sharded_state: list[str]
    options: Options
    large_state: list[str] = field(default_factory=list)
    """What is worth keeping once for each host, at the price of two barriers a step."""
    gradient_terms: list[str] = field(default_factory=list)
    """The state that is always sharded."""
    optimizer_state: list[str] = field(default_factory=list)
    member: "Member | None" = field(default=None, init=False)
    """Set if it is one of a family. A changed copy, as from `replace`, is not."""

    @classmethod
    def of(
        cls,
        program: Program,
        tensors: Mapping[str, Tensor],
        feeds: Mapping[str, Feed],
        options: Options,
    ) -> "Step":
        """`tensors` has the program's state, by name."""
        names = dict.fromkeys(operation.attrs["name"] for operation in program.of(LOAD, STORE))
        state = {name: tensors[name]._storage() for name in names}
        moments = [name for name in names if tensors[name]._role is Role.OPTIMIZER_STATE]
        sharded = moments if options.shards_optimizer else []
        if options.shards_weights:
            sharded = [name for name in names if _is_sharded_weight(tensors[name])]
        terms = [name for name in names if tensors[name]._role is Role.GRADIENT_TERMS]
        others = {name: state[name] for name in names if name not in terms}
        large = _large(others, set(moments), options.shared_from_bytes)
        return cls(program, state, placements_of(feeds), sharded, options, large, terms, moments)

    @functools.cached_property
    def frame(self) -> Program:
        """Its feeds and stores, which a member of a family has without making its program."""
        if self.member:
            return self.member.family.frame.fill(self.member.slots)
        return Program(self.program.of(FEED, STORE))

    @functools.cached_property
    def feed_names(self) -> list[str]:
        return list(dict.fromkeys(feed.attrs["name"] for feed in self.frame.of(FEED)))

    @functools.cached_property
    def digest(self) -> bytes:
        text = self.member.family.text.fill(self.member.slots) if self.member else self._text()
        return hashlib.sha256(f"{text}{self._settings()}".encode()).digest()[:8]

    def outline(self) -> list[tuple[str, str]]:
        """All that decides the plan, line by line, each with its place in the source.

        Names are left out: they shift when one worker builds a layer that the others do not.
        """
        return [*self._lines(), (self._settings(), "")]

    def _text(self) -> str:
        return "\n".join(line for line, _ in self._lines())

    def _settings(self) -> str:
        numbers = {name: i for i, name in enumerate(self.state)}
        layouts = [[numbers[x] for x in names] for names in (self.sharded_state, self.large_state)]
        split = self.presplit.get(WHOLE_FEEDS)
        return f"{self.options}, {layouts}" + f", rows by their tokens as {split}" * bool(split)

    def _lines(self) -> list[tuple[str, str]]:
        numbers: dict[Value | str, int] = {name: i for i, name in enumerate(self.state)}
        lines: list[tuple[str, str]] = []
        firsts: dict[int, int] = {}
        blocks: dict[tuple[int, ...], int] = {}
        for operation in self.program:
            numbers |= dict.fromkeys(operation.outputs, len(lines))
            first = firsts.setdefault(operation.sequence_number or -len(lines), len(lines))
            partner = f" for #{first}" * (first < len(lines))
            if block := operation.block:
                partner += f" in recomputed block {blocks.setdefault(block.path, len(blocks))}"
            lines.append((self._outline(operation, numbers) + partner, operation.source))
        return lines

    def _outline(self, operation: Operation, numbers: Mapping[Value | str, int]) -> str:
        attrs = dict(operation.attrs)
        if operation.op is FEED:
            attrs["name"] = attrs["rows"] and attrs["name"], self.presplit.get(attrs["name"])
        elif operation.op in (LOAD, STORE):
            attrs["name"] = numbers[attrs["name"]]
        for key, item in attrs.items():
            if isinstance(item, np.ndarray):
                attrs[key] = item.item() if item.size == 1 else f"checksum {full_digest(item):x}"
        arguments = [f"#{numbers[value]}" for value in operation.inputs]
        arguments += [f"{key}={item}" for key, item in attrs.items()]
        results = "".join(
            f" -> {describe(x)}" + f" {x.role}" * bool(x.role) for x in operation.outputs
        )
        return f"{operation.op}({', '.join(arguments)}){results}"


class Family:
    """The steps that one trace gives for all the sizes that would have led it the same way."""

    def __init__(self, step: Step, derivation: Derivation) -> None:
        """The step's sizes are Varyings of the derivation."""
        self.derivation = derivation
        self.program = Template(derivation, step.program)
        self.frame = Template(derivation, step.frame)
        self.presplit = Template(derivation, step.presplit)
        with derivation.marking():
            self.text = Stencil(step._text())

    def member(self, sizes: Sequence[int], like: Step) -> Step | None:
        """The step for these sizes, if they fit. `like` has its state and options."""
        if (slots := self.derivation.evaluate(sizes)) is None:
            return None
        step = replace(
            like, program=_LazyProgram(self.program, slots), presplit=self.presplit.fill(slots)
        )
        step.member = Member(self, tuple(sizes), slots)
        return step


class Member(NamedTuple):
    family: Family
    sizes: tuple[int, ...]
    slots: list[Any]
    """Those of the family's derivation, for these sizes."""


class _LazyProgram(Program):
    """A member's plan comes from its family's, so its own program is seldom wanted."""

    def __init__(self, template: Template, slots: list[Any]) -> None:
        self._template, self._slots = template, slots

    @functools.cached_property
    def operations(self) -> list[Operation]:  # type: ignore[override]
        return self._template.fill(self._slots).operations


def _is_sharded_weight(tensor: Tensor) -> bool:
    is_weight = isinstance(tensor, Parameter) or not tensor._stop_gradient
    return is_worth_sharding(tensor.shape) and (is_weight or tensor._role is Role.OPTIMIZER_STATE)


def _large(state: Mapping[str, Storage], moments: set[str], from_bytes: float) -> list[str]:
    """Only the weights count, so that the steps that train and evaluate a model choose alike."""
    sizes = {name: math.prod(x.shape) for name, x in state.items() if x.shape}
    if sum(sizes[x] * state[x].dtype.itemsize for x in sizes.keys() - moments) < from_bytes:
        return []
    least = _LEAST_SHARED_ELEMENTS if from_bytes else 1
    return [name for name, size in sizes.items() if size >= least]


def placements_of(feeds: Mapping[str, Feed]) -> dict[str, Sharded]:
    return {name: feed.placement for name, feed in feeds.items() if isinstance(feed, ShardedBatch)}
