"""The shm backend's handshake and all-gather as native calls. They keep to its protocol."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_void_p

import numpy as np

from collectives.group import Tag, all_gather_record, record_of
from collectives.handshake import HEADER_BYTES, RECORD_BYTES
from collectives.shm.control_block import SPIN_SECONDS, STAGE_BYTES
from collectives.shm.group import ALL_GATHER_DATA, ShmGroup
from dpt.backends.base import Resizable
from dpt.backends.cpu.fast_paths.chain import KERNELS, FastPath, Span, chain
from dpt.backends.cpu.kernels import NativeCall, integers
from dpt.ir.op import DType


class _Barrier(ctypes.Structure):
    _fields_ = (
        *integers("rank", "size", "rounds", "spin_nanoseconds"),
        *integers("rank_stride", "record_bytes", "stage_bytes"),
        *[(name, c_void_p) for name in ("records", "stages", "arrivals", "passes")],
        *[(name, POINTER(c_void_p)) for name in ("ahead", "own")],
    )


class _Handshake(ctypes.Structure):
    _fields_ = (("barrier", POINTER(_Barrier)), ("record", c_char_p), *integers("header_bytes"))


class _Gather(ctypes.Structure):
    _fields_ = (("barrier", POINTER(_Barrier)), ("parts", POINTER(Span)))


class NativeShm:
    """A group's collectives as calls for a chain. Its handshakes from Python enter C too."""

    def __init__(self, group: ShmGroup) -> None:
        self._group, wiring = group, group.shared_barrier.wiring()
        rounds = len(wiring.own)
        barrier = _Barrier(
            *(group.rank, group.size, rounds, int(SPIN_SECONDS * 1e9)),
            *(wiring.rank_stride, RECORD_BYTES, STAGE_BYTES),
            *(wiring.records, wiring.stages, wiring.arrivals, wiring.passes),
            *[(c_void_p * rounds)(*semaphores) for semaphores in (wiring.ahead, wiring.own)],
        )
        self._barrier = ctypes.pointer(barrier)
        exchange = functools.partial(KERNELS.library().dpt_exchange, self._barrier)
        group.shared_barrier.fast_path = exchange

    def handshake(self, record: bytes) -> FastPath:
        """The ranks' notes are not compared."""
        argument = _Handshake(self._barrier, record, HEADER_BYTES)
        call = NativeCall(KERNELS.address("dpt_handshake"), argument)
        return FastPath(call, functools.partial(self._group.finish_handshake, record))

    def all_gather(self, whole: np.ndarray, counts: Sequence[int]) -> list[NativeCall | FastPath]:
        """`whole` is dense, and has this rank's rows in place. `counts` says how many each has."""
        rows = np.split(whole, list(itertools.accumulate(counts[:-1])))
        parts = [x.reshape(-1).view(np.uint8) for x in rows]
        opening = all_gather_record(whole.dtype, len(parts[self._group.rank]))
        calls: list[NativeCall | FastPath] = [self.handshake(opening)]
        for start in range(0, max(map(len, parts)), STAGE_BYTES):
            spans = [Span.of(part[start : start + STAGE_BYTES]) for part in parts]
            calls += self._through_stages((Span * len(spans))(*spans))
        return calls

    def resizable_all_gather(self, dtype: DType, counts: Callable[[], Sequence[int]]) -> Resizable:
        """`counts` gives each rank's rows in the run at hand, where this one knows them."""
        group, spans = self._group, (Span * self._group.size)()
        opening = self.handshake(all_gather_record(dtype, 0))
        calls = [opening, *self._through_stages(spans)]
        run_chain = chain(calls)

        def run(arrays: Sequence[np.ndarray], holding: object = calls) -> None:
            (own, whole), rows = arrays, counts()
            if sum(rows) != len(whole) or not 0 < whole.nbytes <= STAGE_BYTES:
                return group.all_gather_into(own, whole)
            first = sum(rows[: group.rank])
            whole[first : first + rows[group.rank]] = own
            start, row_bytes = whole.ctypes.data, whole.nbytes // len(whole)
            for span, count in zip(spans, rows, strict=True):
                span.start, span.bytes = start, count * row_bytes
                start += count * row_bytes
            opening.call.argument.record = all_gather_record(dtype, own.nbytes)
            return run_chain()

        return run

    def _through_stages(self, parts: ctypes.Array[Span]) -> list[NativeCall | FastPath]:
        gather = _Gather(self._barrier, parts)
        return [
            NativeCall(KERNELS.address("dpt_stage"), gather),
            self.handshake(record_of(Tag.COLLECTIVE, b"", ALL_GATHER_DATA)),
            NativeCall(KERNELS.address("dpt_collect"), gather),
        ]
