"""Choices about how a step runs. None of them changes its result beyond rounding."""

import enum
import math
import operator
from dataclasses import dataclass, replace
from typing import ClassVar

from collectives import cores
from collectives.group import ProcessGroup
from dpt import settings
from dpt.compiler.assignment import ShardAssignment
from dpt.ir.kinds import DType, is_half
from dpt.ir.placement import split_evenly
from dpt.tensor.dtypes import as_dtype, parse_dtype

_BUCKET_MB, _BUCKET_MB_IF_SHARED, _BUCKET_MB_BETWEEN_HOSTS = 25, 8, 1


class ReduceStrategy(enum.Enum):
    """Where the optimizer's state is kept and the update is computed."""

    AllReduce = 0
    """Every host keeps and updates all of the optimizer's state; if it is small, every worker."""
    Reduce = 1
    """Each keeps and updates its share, and the new weights are gathered."""


@dataclass(slots=True, kw_only=True)
class BuildStrategy:
    """Options for how a step is compiled, for `data_parallel` or a `CompiledProgram`.

    `reduce_strategy` is a member of `BuildStrategy.ReduceStrategy`.
    """

    reduce_strategy: ReduceStrategy = ReduceStrategy.AllReduce
    memory_optimize: bool = True
    """Reuse a buffer once its value is no longer needed."""
    bucket_size_mb: float | None = None
    """Gradients are sent as soon as this many MiB of them are ready; with `inf`, all at the end.

    The default is 25 on one host, or 8 if its workers share the weights. On several hosts it is 1,
    so that the link gets to work early.
    """
    gradient_dtype: str | None = None
    """With "float16" or "bfloat16", gradients are rounded to that to be summed over the workers."""
    shard_parameters: bool = False
    """Each worker keeps only its share of the weights, their gradients and the optimizer's state.

    Weights are gathered as they are used. To read one outside a step then takes every rank.
    """
    defer_gradient_sync: bool = False
    """Gradients that a step leaves in `grad` stay with the workers, until a step applies them.

    To use one outside a step is then a collective, which every rank must join.
    """
    allow_tf32: bool = False
    """A GPU may round the factors of float32 products and convolutions to TF32's 11 bits."""

    ReduceStrategy: ClassVar = ReduceStrategy


@dataclass(slots=True, kw_only=True)
class ExecutionStrategy:
    """Options for how a step is run, for `data_parallel` or a `CompiledProgram`."""

    num_threads: int = 0
    """For each worker's matrix products. 0 is the worker's share of the cores."""
    use_compiled_plan: bool = True
    """If False, each op runs alone on its NumPy kernel, and nothing is compiled."""


@dataclass(frozen=True)
class Options:
    """The strategies as they were when a step was made, checked."""

    shards_optimizer: bool
    reuses_memory: bool
    bucket_size_mb: float | None
    num_threads: int
    is_compiled: bool
    micro_batches: int
    gradient_dtype: DType | None
    bitwise_shards: int | None = None
    shards_weights: bool = False
    defers_gradients: bool = False
    shared_from_bytes: float = math.inf
    stands_in_for: int | None = None
    """For a survivor, the number of workers whose shards it runs."""
    allows_tf32: bool = False

    @property
    def is_bitwise(self) -> bool:
        return self.bitwise_shards is not None

    @property
    def is_ordered(self) -> bool:
        """Whether a worker may have several pieces, whose sums are added in a fixed order."""
        return self.is_bitwise or self.stands_in_for is not None

    @property
    def threads(self) -> int | None:
        """None leaves them as they are. BLAS rounds differently with more of them."""
        return 1 if self.is_bitwise else self.num_threads or None

    def bucket_bytes(self, group: ProcessGroup, is_shared: bool = False) -> float:
        if self.is_ordered or self.micro_batches > 1:
            return math.inf  # one that left early would make each of a worker's shards stop midway
        on_one_host = _BUCKET_MB_IF_SHARED if is_shared else _BUCKET_MB
        usual = _BUCKET_MB_BETWEEN_HOSTS if group.local_size < group.size else on_one_host
        return (usual if self.bucket_size_mb is None else self.bucket_size_mb) * 2**20

    def assignment(self, group: ProcessGroup) -> ShardAssignment:
        pieces = self.bitwise_shards or self.stands_in_for or group.size
        if pieces < group.size:
            raise ValueError(
                f"Bitwise mode cuts each batch into {pieces} shards, which is too few for "
                f"{group.size} workers. Use at most {pieces} workers, or raise DPT_BITWISE_SHARDS "
                "in all runs."
            )
        own = split_evenly(pieces, group.size).span(group.rank)
        return ShardAssignment(pieces, range(own.start, own.stop), self.micro_batches)

    @classmethod
    def of(
        cls,
        build: BuildStrategy | None = None,
        execution: ExecutionStrategy | None = None,
        micro_batches: int = 1,
    ) -> "Options":
        build, execution = build or BuildStrategy(), execution or ExecutionStrategy()
        expected = {
            "build_strategy": (build, BuildStrategy),
            "exec_strategy": (execution, ExecutionStrategy),
            "reduce_strategy": (getattr(build, "reduce_strategy", None), ReduceStrategy),
        }
        for name, (given, kind) in expected.items():
            if not isinstance(given, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {given!r}.")
        if build.bucket_size_mb is not None and not build.bucket_size_mb >= 0:
            raise ValueError(f"bucket_size_mb must not be negative, but is {build.bucket_size_mb}.")
        if operator.index(execution.num_threads) < 0:
            raise ValueError(f"num_threads must not be negative, but is {execution.num_threads}.")
        if operator.index(micro_batches) < 1:
            raise ValueError(f"micro_batches must be at least 1, not {micro_batches}.")
        if build.shard_parameters and micro_batches > 1:
            raise ValueError(
                "With shard_parameters all rows pass each layer together, while its weights are "
                "gathered, so micro_batches would save no memory. Use one or the other."
            )
        if build.defer_gradient_sync and micro_batches > 1:
            raise ValueError(
                "With defer_gradient_sync, each micro-batch would keep a gradient of its own. Use "
                "more calls on smaller batches in place of micro_batches."
            )
        sent = None if build.gradient_dtype is None else parse_dtype(build.gradient_dtype)
        if sent is not None and not is_half(sent):
            raise ValueError(f"gradient_dtype must be None, float16 or bfloat16, not {sent}.")
        return cls(
            build.reduce_strategy is ReduceStrategy.Reduce,
            bool(build.memory_optimize),
            build.bucket_size_mb,
            execution.num_threads,
            bool(execution.use_compiled_plan),
            micro_batches,
            None if sent is None else as_dtype(sent),
            shards_weights=bool(build.shard_parameters),
            defers_gradients=bool(build.defer_gradient_sync),
            allows_tf32=bool(build.allow_tf32),
        )

    def in_this_process(self) -> "Options":
        """With what the environment adds. A pool is sent this, whatever its own says."""
        shards, shared_from = cores.bitwise_shards(), settings.shared_from_bytes()
        return replace(self, bitwise_shards=shards, shared_from_bytes=shared_from)
