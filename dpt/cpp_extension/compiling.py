"""Builds C++ and CUDA sources into a library, cached by the content of all that they include."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from dpt import settings
from dpt.backends import build
from dpt.cpp_extension.architecture import architecture_flags
from dpt.cpp_extension.library import module_of
from dpt.files import write_atomically

File: TypeAlias = str | os.PathLike[str]

_CXX_SUFFIXES = (".cc", ".cpp", ".cxx")
# Hidden symbols keep two versions of a library apart in one process.
_CXX_FLAGS = ("-O3", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden")
_CUDA_FLAGS = ("-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")


def get_include() -> str:
    """The folder to search for <dpt/extension.h> in a build of one's own."""
    return str(Path(__file__).with_name("include"))


def get_build_directory() -> str:
    """The folder in which `load` keeps what it builds. `DPT_CACHE_DIR` moves it."""
    return str(build.cache_folder())


def load(
    name: str,
    sources: File | Iterable[File],
    extra_include_paths: File | Iterable[File] | None = None,
    extra_cxx_cflags: str | Iterable[str] | None = None,
    extra_cuda_cflags: str | Iterable[str] | None = None,
    verbose: bool = False,
) -> ModuleType:
    """Compile custom ops, and return a module with a function for each that the sources declare.

    Args:
        name: The module's name.
        sources: Paths of C++ and CUDA files.
        extra_include_paths: Folders to search for headers.
        extra_cxx_cflags: More flags for the C++ compiler.
        extra_cuda_cflags: More flags for nvcc.
        verbose: Whether to show the build's output.
    """
    folders = _paths(extra_include_paths)
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(f"The include path {folder} is not a folder.")
    recipe = _Recipe(_paths(sources), folders, extra_cxx_cflags, extra_cuda_cflags, verbose)
    return build.in_cache(lambda cache: module_of(name, recipe.library_in(cache)))


class _Recipe:
    def __init__(
        self, sources: list[Path], folders: list[Path], cxx: Any, cuda: Any, verbose: bool
    ) -> None:
        _check_sources(sources)
        self._sources, self._verbose = sources, verbose
        self._folders = [*folders, *(source.parent for source in sources)]
        common = ["-std=c++17", *(f"-I{folder}" for folder in (*folders, get_include()))]
        self._compilers: dict[bool, tuple[list[str], list[str]]] = {}
        """By whether it is for CUDA, the command and its flags."""
        if not all(map(_is_cuda, sources)):
            compiler = build.find_compiler(settings.cxx_compiler(), "C++")
            self._compilers[False] = compiler, [*common, *_CXX_FLAGS, *_flags(cxx)]
        if any(map(_is_cuda, sources)):
            compiler = build.find_compiler(settings.cuda_compiler(), "CUDA")
            own = _flags(cuda)
            target = architecture_flags(compiler, own)
            self._compilers[True] = compiler, [*common, *_CUDA_FLAGS, *target, *own]
            _check_for_nvcc([*sources, *folders])
        versions = [build.identity_of(compiler) for compiler, _ in self._compilers.values()]
        self._identity = (sources, self._compilers, versions)

    def library_in(self, cache: Path) -> Path:
        """A list of the files that the last build read saves running the preprocessor."""
        listing = cache / f"{build.digest(self._identity, Path.cwd())}.json"
        if library := self._cached(listing):
            self._say(f"{library} is up to date")
            return library
        with build.locked(listing):
            while not (library := self._cached(listing)):
                self._build(listing)
        return library

    def _build(self, listing: Path) -> None:
        files = self._files_read(listing.parent)
        library = self._library_for(files, listing.parent)
        with contextlib.suppress(_EditedError):
            if not build.is_intact(library):
                write_atomically(library, functools.partial(self._compile, library, files))
            write_atomically(listing, functools.partial(_write_json, files))

    def _cached(self, listing: Path) -> Path | None:
        try:
            files = json.loads(listing.read_text())
        except (FileNotFoundError, ValueError):  # or damaged
            return None
        library = self._library_for(files, listing.parent)
        return library if build.is_intact(library) else None

    def _library_for(self, files: Sequence[str], cache: Path) -> Path:
        return cache / f"{build.digest(self._identity, files, *map(_checksum, files))}.so"

    def _files_read(self, cache: Path) -> list[str]:
        """With the places where a new header would be found before one that is in use."""
        files = set()
        for source in self._sources:
            rule = self._run(_is_cuda(source), cache, "-M", "-MT", "library", source)
            for word in re.findall(r"(?:\\[ #]|\S)+", rule.partition(":")[2].replace("\\\n", " ")):
                files.add(Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)).absolute())
        names = {x.relative_to(y) for x in files for y in self._folders if x.is_relative_to(y)}
        files |= {folder / name for folder in self._folders for name in names}
        # Such as an archive among the flags, which the linker reads.
        flags = [Path(flag) for _, flags in self._compilers.values() for flag in flags]
        files |= {flag.absolute() for flag in flags if os.path.isfile(flag)}
        return sorted(map(str, {*files, *self._sources}))

    def _compile(self, library: Path, files: Sequence[str], draft: Path) -> None:
        parts, has_cuda = list(self._sources), True in self._compilers
        for position, source in enumerate(self._sources):
            if has_cuda and not _is_cuda(source):  # nvcc links, as it knows CUDA's libraries
                parts[position] = draft.with_name(f"{position}.o")
                self._run(False, draft.parent, "-c", source, "-o", parts[position])
        undefined = "-Xlinker=--no-undefined" if has_cuda else "-Wl,--no-undefined"
        self._run(has_cuda, draft.parent, "-shared", undefined, *parts, "-o", draft)
        if self._library_for(files, library.parent) != library:
            raise _EditedError
        build.seal(draft)

    def _run(self, is_cuda: bool, folder: Path, *arguments: File) -> str:
        compiler, flags = self._compilers[is_cuda]
        command = [*compiler, *map(str, arguments), *flags]  # libraries must follow their users
        self._say(shlex.join(command))
        run = build.run_compiler(command, "", folder)
        if run.stderr:
            self._say(run.stderr.rstrip())
        return run.stdout

    def _say(self, text: str) -> None:
        if self._verbose:
            print(text, file=sys.stderr)


class _EditedError(Exception):
    """A file changed while it was being compiled, so the result must not be cached."""


def _check_sources(sources: Sequence[Path]) -> None:
    if not sources:
        raise ValueError("load needs at least one source file.")
    for source in sources:
        if not source.is_file():
            raise FileNotFoundError(f"There is no source file {source}.")
        if source.suffix not in _CXX_SUFFIXES and not _is_cuda(source):
            raise ValueError(
                f"A source's name ends in {', '.join(_CXX_SUFFIXES)} or .cu, unlike {source}. "
                "Headers need not be listed."
            )


def _check_for_nvcc(paths: Iterable[Path]) -> None:
    for path in paths:
        if found := re.search(r'[$`"\\,]', str(path)):
            raise ValueError(f"nvcc would misread the {found[0]} in {path}. Use another path.")


def _is_cuda(source: Path) -> bool:
    return source.suffix == ".cu"


def _paths(given: File | Iterable[File] | None) -> list[Path]:
    items = [given] if isinstance(given, str | os.PathLike) else given or ()
    return list(dict.fromkeys(Path(item).expanduser().absolute() for item in items))


def _flags(given: str | Iterable[str] | None) -> list[str]:
    return shlex.split(given) if isinstance(given, str) else list(map(os.fspath, given or ()))


def _write_json(content: object, file: Path) -> None:
    file.write_text(json.dumps(content))


def _checksum(file: str) -> str | None:
    try:
        with open(file, "rb") as opened:
            return hashlib.sha256(opened.read()).hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
