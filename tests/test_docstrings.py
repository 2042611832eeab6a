"""Every public name says what it does, and its examples run."""

import doctest

import numpy as np
import pytest

import dpt
from tests import public_api

DOCSTRINGS = {
    entry.docstring: entry.name for entry in reversed(list(public_api.entries())) if entry.docstring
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
