"""Opens a shared library of custom ops, and calls its kernels."""

import ctypes
import functools
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dpt.backends.build import in_temporary_folder
from dpt.backends.cpu.kernels import NativeCall, address_of
from dpt.backends.cpu.lowering import NATIVE
from dpt.compiler.fuse import MOST_AXES
from dpt.cpp_extension import abi
from dpt.cpp_extension.definition import Definition, Frame, Groups, float_type
from dpt.cpp_extension.step_call import step_call, zeroing
from dpt.ir.op import REGISTRY, Type
from dpt.ops.checks import NOTE_BYTES, DataError
from dpt.tensor import dtypes

_ELF_64 = b"\x7fELF\x02"
_ELF_HEADER = struct.Struct("=40xQ10xHH2x")  # the section headers' offset, size and count

_opened_paths: set[Path] = set()


def load_library(path: str | os.PathLike[str]) -> ModuleType:
    """The ops of a shared library that was built with dpt's header. This runs its code."""
    file = Path(path).expanduser().resolve()
    return module_of(file.name.partition(".")[0], file)


def module_of(name: str, file: Path) -> ModuleType:
    module = ModuleType(name)
    module.__file__ = str(file)
    definitions = _open(file, file.read_bytes())
    for op_name, definition in definitions.items():
        setattr(module, op_name, definition.as_function())
        # Others may have taken the names since this library was first opened.
        REGISTRY.update({op.name: op for op in (definition._forward, definition._backward)})
    return module


@functools.cache
def _open(file: Path, content: bytes) -> dict[str, Definition]:
    if _is_truncated(content):
        raise ValueError(f"{file} is truncated, at {len(content):,} bytes. Build or copy it again.")
    library = _dlopen(file, content)
    if not hasattr(library, "dpt_abi_version"):
        raise ValueError(f"{file} has no ops: none of its sources includes <dpt/extension.h>.")
    if (version := library.dpt_abi_version()) != abi.VERSION:
        raise ValueError(
            f"{file} uses version {version} of the interface for ops, and this dpt has version "
            f"{abi.VERSION}. Build it again with this dpt's header, or upgrade dpt."
        )
    library.dpt_ops.restype = ctypes.c_void_p
    definitions: dict[str, Definition] = {}
    address = library.dpt_ops()
    while address:
        declaration = abi.Declaration.from_address(address)
        if (name := declaration.name.decode()) in definitions:
            raise ValueError(f"{file} declares the op {name} twice.")
        definitions[name] = _LibraryOp(declaration, library.dpt_invoke, (file, content))
        address = declaration.next
    if not definitions:
        raise ValueError(f"{file} has no ops. Declare one with DPT_OP(name, signature).")
    return definitions


def _is_truncated(content: bytes) -> bool:
    """Loading such a library would kill the process. An ELF file ends with its section headers."""
    if not content.startswith(_ELF_64) or len(content) < _ELF_HEADER.size:
        return False  # the loader refuses it, and says why
    offset, size, count = _ELF_HEADER.unpack_from(content)
    return len(content) < offset + size * count


def _dlopen(file: Path, content: bytes) -> ctypes.CDLL:
    """In place if that gives this very content: the loader remembers what it found at a path."""
    if file not in _opened_paths and file.is_file() and file.read_bytes() == content:
        library = ctypes.CDLL(str(file))
        _opened_paths.add(file)
        return library

    def load_copy(folder: Path) -> ctypes.CDLL:
        (folder / file.name).write_bytes(content)
        return ctypes.CDLL(str(folder / file.name))

    return in_temporary_folder(load_copy)


def _reopened(origin: tuple[Path, bytes], name: str) -> Definition:
    return _open(*origin)[name]


class _LibraryOp(Definition):
    def __init__(self, declared: abi.Declaration, invoke: Any, origin: tuple[Path, bytes]) -> None:
        super().__init__(
            declared.name.decode(),
            declared.signature.decode(),
            any(device[1][0] for device in declared.kernels),
            bool(declared.row_wise),
            declared.whole.decode(),
            declared.summed.decode(),
        )
        self._declared, self._invoke, self._origin = declared, invoke, origin
        NATIVE[self._forward] = functools.partial(self._prepare, False)
        NATIVE[self._backward] = functools.partial(self._prepare, True)

    def __reduce__(self) -> tuple[Any, ...]:
        """With the library's bytes, since its file may have changed or gone."""
        return _reopened, (self._origin, self.__name__)

    def _infer(self, inputs: Groups, attributes: Mapping[str, Any]) -> Sequence[Type | None]:
        rule, names = self._declared.infer, self._signature.outputs
        if not rule:
            return [None] * len(names)
        inference = abi.Inference(rule, inputs, names, attributes, float_type(inputs))
        if message := self._failure_of(inference.invocation):
            raise ValueError(message)
        return inference.results()

    def _run(self, xp: Any, frame: Frame) -> None:
        if not (kernel := self._kernel_for(frame, on_gpu=xp is not np)):
            missing = ("" if xp is np else "cuda_") + (
                "backward" if frame.is_backward else "forward"
            )
            raise NotImplementedError(
                f"{self.__name__} has no {'CPU' if xp is np else 'CUDA'} kernel. Declare one with "
                f".{missing}(), or choose another device."
            )
        dense = {
            name: [x if x.flags.c_contiguous else x.copy(order="C") for x in group]
            for name, group in frame.inputs.items()
        }
        call = abi.invocation_of(kernel, dense, frame.outputs, frame.attributes)
        if xp is not np:
            call.stream = xp.cuda.get_current_stream().ptr
        if message := self._failure_of(call):
            raise DataError(f"{self._backward if frame.is_backward else self._forward}: {message}")

    def _describe(self, error: Exception) -> str:
        """The check puts the op's name in front."""
        return str(error).partition(": ")[2] if isinstance(error, DataError) else str(error)

    def _kernel_for(self, frame: Frame, on_gpu: bool) -> int | None:
        is_double = float_type(frame.inputs) == dtypes.float64
        return self._declared.kernels[on_gpu][frame.is_backward][is_double]

    def _failure_of(self, call: abi.Invocation) -> str | None:
        error = ctypes.create_string_buffer(NOTE_BYTES)
        call.error, call.error_size = ctypes.addressof(error), len(error)
        return error.value.decode(errors="replace") if self._invoke(ctypes.byref(call)) else None

    def _prepare(self, is_backward: bool, *arrays: np.ndarray, **attrs: Any) -> NativeCall | None:
        count = sum(self._layout(is_backward, attrs["counts"])[0].values())
        inputs, note, outputs = arrays[:count], arrays[count], arrays[count + 1 :]
        dense = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in inputs]
        copies = [(x, spare) for x, spare in zip(inputs, dense, strict=True) if x is not spare]
        frame = self._frame(is_backward, dense, outputs, attrs)
        kernel = self._kernel_for(frame, on_gpu=False)
        is_dense = all(y.flags.c_contiguous and y.flags.writeable for y in (note, *outputs))
        if not (kernel and is_dense and note.size) or any(x.ndim > MOST_AXES for x, _ in copies):
            return None
        if self._rows(frame.inputs) == (0,):
            return zeroing(*outputs)
        call = abi.invocation_of(kernel, frame.inputs, frame.outputs, frame.attributes)
        return step_call(address_of(self._invoke), call, copies, note, outputs)
