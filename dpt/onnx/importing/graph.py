"""An ONNX graph as plain data, in which every value has a name of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dpt.ir.op import DType

ABSENT = ""
"""The name of an optional input or output that is left out."""


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    opset: int = 0
    name: str = ""
    module: str = ""
    """The path of the layer that it was exported from, if the file tells."""

    def __str__(self) -> str:
        return f"The {self.op} node {shown(self.name or self.outputs[0])}"

    @property
    def subgraphs(self) -> list[Graph]:
        return [item for item in self.attrs.values() if isinstance(item, Graph)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        captured = [name for graph in self.subgraphs for name in graph.captures]
        return [name for name in self.inputs if name] + captured


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]

    def walk(self) -> Iterator[Node]:
        """Every node, with those of a subgraph before the node that holds it."""
        for graph_node in self.nodes:
            for graph in graph_node.subgraphs:
                yield from graph.walk()
            yield graph_node

    @property
    def captures(self) -> list[str]:
        own = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def prune(self) -> None:
        """Drop the nodes that lead to no output."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                for graph in node.subgraphs:
                    graph.prune()
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]

    @functools.cached_property
    def last_uses(self) -> list[list[str]]:
        """For each node, the computed values that nothing after it needs. Rewrite it first."""
        last: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            last |= {name: position for name in node.reads if name in last}
            last |= dict.fromkeys(node.outputs, position)
        uses: list[list[str]] = [[] for _ in self.nodes]
        for name in last.keys() - {*self.outputs, ABSENT}:
            uses[last[name]].append(name)
        return uses


class Input(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...] | None
    """None for a size that is free, or in place of the tuple if even the rank is."""


@dataclass(eq=False)
class Model:
    graph: Graph
    inputs: dict[str, Input]
    output_names: list[str]
    stored: dict[str, np.ndarray]
    """The initializers and the values of Constant nodes, of subgraphs too."""
    initializers: set[str]
    has_modules: bool
    """Whether two nodes have the same `module` exactly if one layer made both."""


def shown(text: object) -> str:
    """A file's text, as a message may quote it."""
    quoted = repr(text)
    return quoted if len(quoted) <= 120 else f"{quoted[:58]}...{quoted[-58:]}"
