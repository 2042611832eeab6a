"""Every public name says what it does, and its examples run."""

import doctest
import inspect
import re

import griffe
import numpy as np
import pytest

import dpt
from tests import public_api

ENTRIES = {entry.name: entry for entry in public_api.entries() if entry.section != public_api.OPS}
DOCSTRINGS = {
    entry.docstring: entry.name for entry in reversed(ENTRIES.values()) if entry.docstring
}


def failures_of(docstring, name):
    names = {"dpt": dpt, "nn": dpt.nn, "F": dpt.nn.functional, "np": np}
    test = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("docstring", [x for x in DOCSTRINGS if ">>>" in x], ids=DOCSTRINGS.get)
def test_the_example_gives_what_it_shows(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not (report := failures_of(docstring, DOCSTRINGS[docstring])), report


def test_a_wrong_example_fails():
    assert "Expected" in failures_of(">>> dpt.ones([2]).shape\n[3]", "wrong")


def is_described(entry):
    """An attribute may be described by its class, which also covers operators and `forward`."""
    member = entry.name.removeprefix(f"{entry.owner}.")
    if entry.docstring or not entry.owner:
        return bool(entry.docstring)
    if entry.is_inherited or " " in member or member.startswith("__") or member == "forward":
        return True
    return bool(re.search(rf"\b{member}\b", ENTRIES[entry.owner].docstring))


def test_every_public_name_is_described():
    assert [name for name, entry in ENTRIES.items() if not is_described(entry)] == []


def test_every_layer_has_an_example():
    layers = [
        x for x in vars(dpt.nn).values() if inspect.isclass(x) and issubclass(x, dpt.nn.Layer)
    ]
    assert [layer.__name__ for layer in layers if ">>>" not in layer.__doc__] == []


def test_described_arguments_exist():
    strays = [
        (name, parameter.name)
        for name, entry in ENTRIES.items()
        for section in griffe.parse_google(griffe.Docstring(entry.docstring), warnings=False)
        if isinstance(section, griffe.DocstringSectionParameters)
        if entry.signature and not entry.owner and "**" not in entry.signature
        for parameter in section.value
        if not re.search(rf"\b{parameter.name.strip('*')}\b", entry.signature)
    ]
    assert strays == []
