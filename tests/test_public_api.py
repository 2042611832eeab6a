from types import SimpleNamespace

import pytest

import dpt
from docs import generate_api
from tests import public_api

ENTRIES = list(public_api.entries())
REMEDY = f"Run `{generate_api.COMMAND}`"


def broken_now():
    return public_api.breaks(public_api.read_pins(), public_api.signatures(public_api.entries()))


def test_the_reference_is_up_to_date():
    pages = generate_api.pages(ENTRIES)
    assert set(generate_api.FOLDER.iterdir()) < set(pages)
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert not stale, f"The reference is out of date. {REMEDY}."


def test_no_promised_name_or_signature_is_broken():
    assert not broken_now(), "Users' programs rely on these."


def test_every_public_name_is_pinned():
    names = public_api.unpinned(public_api.read_pins(), ENTRIES)
    assert not names, f"{REMEDY} to promise these for ever, or make them private."


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(x, axis=0, *, keep=False)", []),
        ("(x=None, axis=0, keep=False, more=1, *rest, **options)", []),
        ("(x, *, keep=False)", ["lost the argument axis"]),
        ("(x, dim=0, *, keep=False)", ["lost the argument axis"]),
        ("(axis=0, x=None, *, keep=False)", ["moved the argument x", "moved the argument axis"]),
        ("(x, more=1, axis=0, *, keep=False)", ["moved the argument axis"]),
        ("(x, *, axis=0, keep=False)", ["moved the argument axis"]),
        ("(x, /, axis=0, *, keep=False)", ["no longer takes x by name"]),
        ("(x, axis, *, keep=False)", ["now requires axis"]),
        ("(x, axis=0, *, keep=False, more)", ["now requires more"]),
        ("(x, axis=None, *, keep=False)", ["changed the default of axis from 0 to None"]),
        ("", ["is no longer callable"]),
    ],
)
def test_a_signature_may_grow_but_not_change(new, expected):
    assert list(public_api.changes("(x, axis=0, *, keep=False)", new)) == expected


def test_changes_to_the_real_code_are_noticed(monkeypatch):
    monkeypatch.setattr(dpt.linalg, "__all__", [])
    monkeypatch.delattr(dpt.Tensor, "__matmul__")
    monkeypatch.setattr(dpt.io.DataFeeder, "feed", lambda self: None)
    monkeypatch.setattr(dpt.Tensor, "novelty", lambda self: None, raising=False)
    ops = {op.name: op for op in public_api.STORED_OPS if op.name != "tanh"}
    ops["sum"] = SimpleNamespace(name="sum", samples=ops["argmax"].samples)
    monkeypatch.setattr(public_api, "STORED_OPS", ops.values())
    parser = public_api.build_parser()
    parser.set_defaults(max_restarts=1)
    monkeypatch.setattr(public_api, "build_parser", lambda: parser)

    assert set(broken_now()) >= {
        "dpt.linalg.svd is gone",
        "dpt.Tensor.__matmul__ is gone",
        "dpt.io.DataFeeder.feed lost the argument iterable",
        "op tanh is gone",
        "op sum lost the argument axes",
        "op sum now requires axis",
        "dpt-launch --max-restarts changed the default of value from 0 to 1",
    }
    assert "dpt.Tensor.novelty" in public_api.unpinned(public_api.read_pins(), public_api.entries())
