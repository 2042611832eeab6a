"""Traces a body with sizes that vary, so that the trace can be resized for later calls."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import TracebackType

from dpt.ir.placement import split_evenly
from dpt.ir.structural import FEED
from dpt.ir.templates import Template, varyings_in
from dpt.ir.varying import VARYING, Derivation, Varying, plain
from dpt.runtime.guards.checks import Guards
from dpt.runtime.guards.locations import is_a
from dpt.runtime.guards.observer import Abandoned, Observer
from dpt.runtime.guards.trust import CONTAINERS
from dpt.runtime.step import Family, Step
from dpt.runtime.tracing.arguments import is_even
from dpt.runtime.tracing.recording import Recording
from dpt.runtime.tracing.sizes import LEAST_VARYING, Axes, InputSizes
from dpt.tensor.provenance import user_line
from dpt.tensor.tensor import Tensor


class NeedsPlainSizes(Exception):
    """The body may not have run as it would with plain sizes on `axes`. Its changes are undone."""

    def __init__(self, axes: set[int], place: str = "") -> None:
        self.axes, self.place = axes, place


@dataclass(frozen=True)
class Resizer:
    """Makes the parts of a trace for other sizes."""

    axes: Axes
    family: Family
    python_values: Template
    """What the body returned, and what it assigned."""

    def resize(
        self, sizes: InputSizes, step: Step, guards: Guards, recording: Recording
    ) -> tuple[Step, Guards, Recording] | None:
        found = self.axes.sizes_in(sizes)
        resized = self.family.member(found, step) if found else None
        if not (resized and resized.member):
            return None
        returned, assigned = self.python_values.fill(resized.member.slots)
        guards = copy.copy(guards)
        guards.assignments = list(zip((x for x, _ in guards.assignments), assigned, strict=True))
        return resized, guards, dataclasses.replace(recording, returned=returned)

    def stuck_axes(self) -> Iterator[tuple[int, str]]:
        """Those on which no size nearby would fit, each with the place that needed the number."""
        derivation, own = self.family.derivation, self.axes.sizes_in(self.axes.sizes) or []
        for group, place in derivation.conversions.items():
            size = own[group]
            nearby = {size - 1, size + 1, size + 2, size + 8, size + 32, 2 * size}
            trials = ([*own[:group], n, *own[group + 1 :]] for n in nearby if n >= LEAST_VARYING)
            if not any(map(derivation.evaluate, trials)):
                yield from ((axis, place) for axis in self.axes.groups[group])


class VaryingRun:
    """A block in which a body runs on Varyings. If it fails, so might they have."""

    def __init__(self, axes: Axes, observer: Observer) -> None:
        self._axes, self._observer, self._footprint = axes, observer, observer.footprint
        self._derivation = Derivation(axes.sizes_in(axes.sizes) or [], user_line)
        self.shapes = axes.shapes(self._derivation.sizes)

    def __enter__(self) -> "VaryingRun":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._derivation.close()
        if error is not None:
            self._footprint.undo()
        if isinstance(error, Exception | Abandoned) and not isinstance(error, NeedsPlainSizes):
            raise NeedsPlainSizes(self._axes.varying) from error

    def require_sure(self, recording: Recording, has_python_ops: bool) -> None:
        """Raise unless the body went as it would with plain sizes, and has let none escape."""
        footprint = self._footprint
        if has_python_ops or footprint.may_misread_any or not self._observer.is_complete:
            raise NeedsPlainSizes(self._axes.varying)
        kept = [footprint.misread, recording.effects, recording.writes, *self._left_outside()]
        self._refuse(varyings_in(kept, _is_tensor))

    def _left_outside(self) -> Iterator[object]:
        """What the body put in older objects. A size that is itself assigned can be resized."""
        for (_, _, form), location in self._footprint.locations.items():
            if form == "{0}" and is_a(location.owner, CONTAINERS):
                before = set(map(id, location.before))
                yield [member for member in location.content() if id(member) not in before]
            elif location.is_new_key and not location.write:
                yield location.name, location.content()
            elif location.write and (content := location.content()) is not location.before:
                is_assigned = id(location.owner) not in self._footprint.caches
                yield location.name
                yield None if is_assigned and type(content) in VARYING else content

    def resizer(self, step: Step, guards: Guards, recording: Recording) -> Resizer:
        rows = {x.attrs["name"]: x.output.sizes for x in step.frame.of(FEED)}
        for name, placement in step.presplit.items():
            if name in rows and is_even(placement):
                step.presplit[name] = split_evenly(rows[name][0], len(placement.split))
        assigned = [content for _, content in guards.assignments]
        values = Template(self._derivation, (recording.returned, assigned), skips=_is_tensor)
        return Resizer(self._axes, Family(step, self._derivation), values)

    def settle(self, recording: Recording) -> None:
        """Leave plain numbers wherever the body left Varyings. The recording is a resized one."""
        self._refuse(varyings_in(recording.returned, _is_tensor))
        self._derivation.close()
        for location in self._footprint.locations.values():
            if location.write and type(content := location.content()) in VARYING:
                location.write(plain(content))

    def _refuse(self, varyings: Iterable[Varying]) -> None:
        """Those of an earlier run are constants by now."""
        if own := [x for x in varyings if x._derivation is self._derivation]:
            groups = {group for x in own for group in x._sizes}
            place = next(filter(None, map(self._derivation.conversions.get, groups)), "")
            raise NeedsPlainSizes({axis for i in groups for axis in self._axes.groups[i]}, place)


def _is_tensor(item: object) -> bool:
    """One that the body computed has no elements afterwards, and its `shape` is plain."""
    return is_a(item, Tensor)
