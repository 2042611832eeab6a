import bdb
import collections
import contextlib
import copy
import gc
import pickle
import sys
import types
import warnings
import weakref

import numpy as np
import pytest

import dpt
from dpt import nn, static
from tests import jobs
from tests.tensor import view_cases as cases

pytestmark = pytest.mark.filterwarnings("error")

STATEMENTS = cases.WRITES + cases.AS_IN_PYTORCH
EXPECTED = cases.expected()
WAYS = {
    "eager": lambda body: body,
    "step": dpt.data_parallel,
    "untraced": dpt.data_parallel(trace=False),
}
every_way = pytest.mark.parametrize("decorate", WAYS.values(), ids=WAYS)


@contextlib.contextmanager
def caught():
    """Unlike an error filter, this sees what is warned of while a tensor is being freed."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def run(source, decorate=WAYS["eager"]):
    """Run the lines as a function of `z`, which is zeros. Returns z, the result and warnings."""
    z = dpt.zeros([2, 2])
    names = {"z": z, **{m.__name__.split(".")[-1]: m for m in (dpt, nn, collections, copy, types)}}
    exec(compile("def body(): " + source.replace("\n", "\n "), "script.py", "exec"), names)
    with caught() as seen:
        result = decorate(names.pop("body"))()
        result = None if result is None else result.tolist()
        return z.tolist(), result, seen


@every_way
def test_writes_give_what_paddle_or_pytorch_gave(decorate):
    cases.rows_of_the_batch(dpt, decorate)
    with caught() as seen:
        outcomes = {statement: cases.outcome(statement, dpt, decorate) for statement in STATEMENTS}
    assert outcomes == EXPECTED
    assert not seen


@pytest.mark.parametrize(("workers", "way"), [(3, "shm"), (2, "cpu_num")])
def test_with_several_workers(workers, way):
    job = jobs.run([cases.__file__], workers, way, env={"EVERY": "16"})
    assert "checked 5" in job.stdout
    assert "Warning" not in job.stderr


def test_a_static_program_records_them():
    dpt.enable_static()
    for statement in (s for s in STATEMENTS if "backward" not in s):
        with static.program_guard(main := static.Program(), startup := static.Program()):
            start = nn.initializer.Assign(cases.START)
            w = dpt.create_parameter([3, 4], "float32", default_initializer=start)
            z, i = dpt.to_tensor(cases.START) * 1, dpt.to_tensor(1)
            v = static.data("batch", [-1, 4]).sum(0)
            exec(statement, {"lib": dpt, "np": np, "z": z, "w": w, "v": v, "i": i})
        static.Executor().run(startup)
        results = static.Executor().run(main, {"batch": cases.BATCH}, [z, w])
        assert [x.ravel().tolist() for x in results] == EXPECTED[statement], statement


def test_static_gradients_copies_and_loading():
    dpt.enable_static()
    x = static.data("x", [-1, 2])
    w = dpt.create_parameter([2], "float32", default_initializer=nn.initializer.Constant(1))
    kept = w.detach()
    kept.add_(10)
    h = x * w
    h[1:][:, 0] = 0
    ((_, gradient),) = static.append_backward(h.sum())
    executor = static.Executor()
    executor.run(static.default_startup_program())
    w[1:].set_value(np.array([3]))  # at once, as for `w` itself, and not at each run
    assert w.tolist() == [1, 3]
    w.set_value([1, 2])
    results = executor.run(feed={"x": np.ones((3, 2))}, fetch_list=[h, gradient, kept])
    assert [x.tolist() for x in results] == [[[1, 2], [0, 2], [0, 2]], [1, 3], [11, 12]]


@every_way
def test_a_cache_and_a_table_over_several_calls(decorate):
    cache, table = dpt.zeros([2, 1, 3]), nn.Embedding(3, 2, sparse=True)
    position, others = dpt.to_tensor(0), table.weight[1:].tolist()

    def next_slot():
        slot = cache[1][:, position]
        position.add_(1)
        return slot

    @decorate
    def body(x):
        next_slot()[...] = x
        table.weight.data[0].zero_()
        table(dpt.to_tensor([0, 2])).sum().backward()
        table.weight.grad[2][0] = 7

    for x in (4.0, 5.0):
        body(x)
    assert cache.tolist() == [[[0, 0, 0]], [[4, 5, 0]]]
    assert table.weight.tolist() == [[0, 0], *others]
    assert table.weight.grad.tolist() == [[2, 2], [0, 0], [7, 2]]


@every_way
def test_gradients_flow_through_a_buffer_made_outside(decorate):
    buffer, w = dpt.zeros([2, 2]), dpt.to_tensor([1.0, 2.0], stop_gradient=False)

    @decorate
    def body(x):
        buffer[0][:] = x * w
        buffer[1][0] = w[1]
        (buffer * w).sum().backward()  # w0 ** 2 + w1 ** 2 + w0 * w1

    body(np.ones(2))
    assert (w.grad.tolist(), buffer.tolist()) == ([4, 5], [[1, 2], [2, 0]])


def test_a_loop_that_the_interpreter_has_specialized():
    z = dpt.zeros([3])
    kept = z.detach()
    for _ in range(200):
        z[:][0] += 1
        z[:][1:2] += 1
        z[2:].add_(1)
        kept[0] += 1
        kept[1:2] += 1
        kept.add_(1)
    assert (z.tolist(), kept.tolist()) == ([200, 200, 200], [400, 400, 200])


def test_a_write_sees_what_its_operands_did_to_the_base():
    z = dpt.zeros([2])
    z[:1].add_(z.add_(1)[1:])
    assert z.tolist() == [2, 1]


def test_a_write_that_would_lose_a_gradient_is_refused():
    w, y = (dpt.to_tensor([[1.0]], stop_gradient=False) for _ in range(2))
    with pytest.raises(ValueError, match="trainable leaf"):
        w[0][0] = y[0][0] * 2
    with pytest.raises(ValueError, match="trainable leaf"):
        w[:].add_(y).add_(1)
    assert w.tolist() == [[1]]
    w.detach()[0] = y[0] * 2
    assert (w.tolist(), w.is_leaf) == ([[2]], True)


def test_a_statement_at_a_prompt(capsys):
    z = dpt.zeros([2])
    exec(compile("z[1:].add_(7)", "<stdin>", "single"), {"z": z})
    assert (z.tolist(), "[7.]" in capsys.readouterr().out) == ([0, 7], True)


COPIES = [
    "c = z.detach(); c.add_(1); return c + z",
    "c = z.detach(); c.add_(1); return z + c",
    "c = z.detach(); c[:] = 1; return c",
    "c = z.detach(); c.__setitem__(..., 1); return c",
    "c = z.detach(); c[:][:] = 1; return c",
    "c = z.detach(); c.set_value(z + 1); c.set_value(c * 1); c.add_(0); return z + 1",
    "c = z.detach(); c.add_(2); c.lerp_(z, 0.5); return z + 1",
    "c = z.detach(); c.add_(2); c.lerp_(z.detach(), 0.5); return z + 1",
    "c = z[:]; c.add_(1); return c + z",
    "c = z[:]; add = c.add_; del c; add(1); return add.__self__",
    "c = [z.detach()]; c[0].add_(1); return c[0]",
    "c = {'w': z.detach()}; c['w'][:] = 1; return c['w']",
    "c = {}; c.setdefault('w', z.detach()).add_(1); return c['w']",
    "c = collections.defaultdict(z.detach); c['w'].add_(1); return c['w']",
    "c = types.SimpleNamespace(shadow=z.detach()); c.shadow.add_(1); return c.shadow",
    "c = z.split(1); c[0].add_(1); return c[0]",
    "c = []; c.extend(map(dpt.Tensor.add_, (x for x in [z.detach()]), [1])); return c[0]",
    "(c := z.detach()).add_(1); return c",
    "c = z.detach().add_(1); return c",
    "c = z.detach().add_(2).scale_(0.5); return c",
    "return z.detach().add_(1) * 1",
    "return (lambda c: (c.add_(1), c)[1])(z.detach())",
    "return dpt.stack([row.add_(1) for row in z])",
    "c = copy.copy(z.detach()); c.add_(1); return c",
]


@every_way
def test_a_view_that_is_kept_stays_a_copy(decorate):
    for source in COPIES:
        if "copy.copy" not in source or decorate is WAYS["eager"]:
            assert run(source, decorate) == ([[0, 0], [0, 0]], [[1, 1], [1, 1]], []), source


@every_way
def test_averaged_weights_stay_apart(decorate):
    w = dpt.to_tensor([0.0], stop_gradient=False)
    averages = {"lerp": w.detach(), "sum": w.detach()}

    @decorate
    def body():
        w.detach().add_(8)
        averages["lerp"].lerp_(w.detach(), 0.5)
        averages["sum"].scale_(0.5).add_(w.detach() * 0.5)

    body()
    body()
    assert [x.item() for x in (w, *averages.values())] == [16, 10, 10]


LOST = [
    "\nrow = z[0]\nrow[1] = 5",
    "\nrow = z[0]\nrow[1] += 5",
    "\nrow = z[0]\nrow[:1][0] = 5",
    "\nfor row in z:\n row[0] = 1",
    "\nflat = z.reshape([-1])\nflat.add_(1).scale_(2)",
    "\nc = z.detach()\nc.add_(1)",
    "\nparts = z.split(2)\nparts[0].set_value([[1, 1]])",
    "\ndef fill(x):\n x[0] = 1\nfill(z[0])",
    "\npass\n[x.detach().add_(1) for x in [z]]",
    "\npass\n(lambda: z.detach().add_(1))()",
    "\npass\nnn.initializer.Constant(1)(z[0])",
    "\nc = [z[0]]; c[0].add_(1); c[0].sum()\nc.pop().add_(1)",
    "\npass\nz[0].add_(1)[1] = 5",
    "\npass\nz[0].data += 1",
]


@every_way
def test_a_lost_write_is_warned_of_with_its_line(decorate):
    for source in LOST:
        z, _, seen = run(source, decorate)
        assert z == [[0, 0], [0, 0]], source
        assert {(x.category, x.filename, x.lineno) for x in seen} == {
            (RuntimeWarning, "script.py", 3)
        }, source


@every_way
def test_using_the_base_instead_is_warned_of_at_once(decorate):
    _, result, (warning,) = run("\nrow = z[0]\nrow[1] = 5\ny = z * 2\nreturn y + row", decorate)
    assert (result, warning.lineno) == ([[0, 5], [0, 5]], 3)
    assert "script.py:4 then uses the unchanged tensor" in str(warning.message)


def test_a_step_that_only_returns_the_write_warns():
    z, result, (warning,) = run("return z[0].add_(1)", dpt.data_parallel)
    assert (z, result) == ([[0, 0], [0, 0]], [1, 1])
    assert "the step returns the copy" in str(warning.message)


@every_way
def test_a_view_that_is_passed_to_a_step(decorate):
    z = dpt.zeros([2, 2])

    @decorate
    def fill(x, reads):
        x[0] = 1
        return x.sum() if reads else None

    for _ in range(2):
        with caught() as seen:
            assert fill(z[0], True).item() == 1
            assert not seen
            fill(z[0], False)
            gc.collect()  # tracing may leave the arguments in a cycle
        assert [x.filename for x in seen] == [__file__]


def test_a_copy_that_a_step_reads_is_not_warned_of():
    z = dpt.zeros([2, 2])
    held = [z[0]]
    step = dpt.data_parallel(lambda: held[0] * 2)
    step()
    held[0][1] = 5
    assert (step().tolist(), z.sum().item()) == ([0, 10], 0)


def test_a_write_that_is_still_unread_at_exit_is_warned_of():
    job = jobs.run(["-c", "import dpt\nw = dpt.ones([2])\nc = w.detach()\nc.zero_()"], 1, "cpu_num")
    assert "<string>:4: RuntimeWarning: This write changed a copy" in job.stderr


def test_dpt_itself_neither_writes_through_nor_warns():
    w, g = dpt.to_tensor([1.0], stop_gradient=False), dpt.ones([1])
    layer, start = nn.Layer(), dpt.ones([2, 1])
    with caught() as seen:
        w.grad = g
        w.grad.zero_()
        w.clear_grad()
        layer.register_buffer("buffer", start[0])
        layer.buffer.add_(1)
        layer.set_state_dict({"buffer": [5]})
        trained = start[1]
        trained.stop_gradient = False
        (trained * 2).backward()
        dpt.optimizer.SGD(0.1, parameters=[trained]).step()
        dpt.roll(start, 0).zero_()
        dpt.einsum("ij->ji", start).zero_()
        del layer, trained
    assert (g.tolist(), start.tolist(), seen) == ([1], [[1], [1]], [])


@contextlib.contextmanager
def hooked(install, hook):
    previous = sys.gettrace() if install is sys.settrace else sys.getprofile()
    install(hook)
    try:
        yield
    finally:
        install(previous)


class Stepping(bdb.Bdb):
    """A debugger that stops at every line, and looks at the variables."""

    def __call__(self, frame, event, argument):
        self.reset()
        self.botframe = frame.f_back
        return self.trace_dispatch

    def user_line(self, frame):
        len(frame.f_locals)


def look_at_locals(frame, event, argument):
    len(frame.f_locals)
    return look_at_locals


@pytest.mark.parametrize(
    ("install", "hook"),
    [(sys.settrace, look_at_locals), (sys.setprofile, look_at_locals), (sys.settrace, Stepping())],
)
def test_a_trace_function_changes_nothing(install, hook):
    with hooked(install, hook):
        written = run("z[0][1] = 5; z.detach()[1].add_(1).add_(1)")
        kept = [run(source) for source in COPIES[:4]]
    assert written == ([[0, 5], [2, 2]], None, [])
    assert kept == [([[0, 0], [0, 0]], [[1, 1], [1, 1]], [])] * 4


def test_a_debugger_that_holds_on_to_a_view_gets_a_warning():
    z, held = dpt.zeros([2, 2]), []
    with caught() as seen:
        with hooked(sys.setprofile, lambda frame, event, result: held.append(result)):
            z[0][1] = 5
        held.clear()
    assert (z.sum().item(), [x.filename for x in seen]) == (0, [__file__])


def test_a_view_keeps_neither_its_base_nor_its_graph_alive():
    h = dpt.to_tensor([[1.0, 2.0]], stop_gradient=False).exp()
    base, elements = weakref.ref(h), weakref.ref(h._read())
    gc.disable()
    try:
        row = h[0].detach()
        row[0] = 1
        assert row[0].item() == 1
        del h
        assert (base(), elements()) == (None, None)
    finally:
        gc.enable()


def test_views_of_views_in_a_loop_remember_only_so_much():
    x = first = dpt.zeros([2])
    for _ in range(100):
        x = x.detach()
    x[:][0] = 1
    assert (x.tolist(), first.tolist(), len(x._links) < 50) == ([1, 0], [0, 0], True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_is_a_plain_tensor(duplicate):
    z = dpt.zeros([2, 2])
    row = z[0]
    row[0] = 1
    twin, base = duplicate((row, z))
    duplicate(z[0])[1] = 2
    z.numpy()[1] = 3
    with caught() as seen:
        twin[1] = 4
        assert (base.sum().item(), z.sum().item(), row.tolist()) == (0, 0, [1, 0])
        del twin
    assert not seen
