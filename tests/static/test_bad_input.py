import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt import static
from dpt.nn import functional as F

X, Y = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3), np.array([0, 1, 2, 1], "int32")
GOOD = {"image": X, "label": Y}


@pytest.fixture
def loss():
    scores = static.nn.fc(static.data("image", [-1, 3]), 3)
    loss = F.cross_entropy(scores, static.data("label", [-1], "int32"))
    dpt.optimizer.Momentum(0.1).minimize(loss)
    return loss


def state():
    names = ["fc_0.w_0", "fc_0.b_0", "fc_0.w_0_velocity_0", "fc_0.b_0_velocity_0"]
    return [np.array(static.global_scope().find_var(name)).tolist() for name in names]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"image": X}, "'label' .* was not fed. Add it"),
        ({**GOOD, "lable": Y}, r"no input named 'lable'. Remove it.*\['image', 'label'\]"),
        ({**GOOD, "image": X[:, :2]}, r"'image' .* \[-1, 3\], but was fed \[4, 2\]. Reshape"),
        ({**GOOD, "label": Y[:, None]}, r"'label' .* \[-1\], but was fed \[4, 1\]. Reshape"),
        ({**GOOD, "label": Y[:3]}, r"'label' is \[3\].*matching numbers of rows"),
        ({**GOOD, "label": Y[:1]}, r"'label' is \[1\].*matching numbers of rows"),
        ({**GOOD, "image": [[1, 2, 3], [4]]}, "'image' a rectangular array"),
        ({**GOOD, "label": Y + 0.5}, "'label' was declared int32, but was fed float64.*astype"),
        ({**GOOD, "label": [0, 1, 2, 2**32]}, "'label' .* cannot hold 4294967296. Correct"),
        ({**GOOD, "label": np.int32([0, 1, 2, 3])}, "Label 3 is out of range.*0 to 2. Correct"),
        ({**GOOD, "label": np.int32([-1, 1, 2, 0])}, "Label -1 is out of range"),
        ([X, Y], "feed must be a dict.*DataFeeder"),
    ],
)
def test_a_bad_feed_changes_nothing(loss, runner, start, feed, message):
    start()
    run = runner()
    run(GOOD, [loss])
    before = state()
    with pytest.raises((ValueError, TypeError), match=message):
        run(feed, [loss])
    assert state() == before
    run(GOOD, [loss])
    assert state() != before


@pytest.mark.parametrize(
    ("name", "message"),
    [("fc_0.w0", "Did you mean 'fc_0.w_0'"), ("image@GRAD", "stop_gradient = False")],
)
def test_an_unknown_fetch_changes_nothing(loss, runner, start, name, message):
    start()
    before = state()
    with pytest.raises(ValueError, match=message):
        runner()(GOOD, [name])
    assert state() == before


def test_a_startup_program_that_never_ran(loss, runner, start):
    run = runner()
    with pytest.raises(RuntimeError, match=r"'fc_0.w_0' has no value.*Run the start-up program"):
        run(GOOD, [loss])
    start()
    assert run(GOOD, [loss])[0] > 0


@pytest.mark.parametrize("count", ["0", "abc", "-2"])
def test_a_bad_cpu_num(loss, start, monkeypatch, count):
    start()
    before = state()
    monkeypatch.setenv("CPU_NUM", count)
    with pytest.raises(ValueError, match=f"CPU_NUM.*{count}"):
        static.Executor().run(static.CompiledProgram(static.default_main_program()), GOOD)
    assert state() == before


@pytest.mark.parametrize(
    "array",
    [X.astype("float64") / 3, X.astype(">f4"), np.asfortranarray(X), X[::-1], X > 0, X[:0]],
    ids=["float64", "big-endian", "fortran", "reversed", "bool", "empty"],
)
def test_a_feed_is_converted(runner, array):
    doubled = static.data("x", [-1, 3]) * 2
    (found,) = runner()({"x": array}, [doubled])
    assert_array_equal(found, array.astype("float32") * 2, strict=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: static.data("x", [1]), "already has a variable named 'x'"),
        (lambda x: static.data("y", [-2]), "a size that varies is -1"),
        (lambda x: bool(x.sum() > 0), "Fetch it with Executor.run"),
        (lambda x: static.nn.fc(x, 2, activation="rleu"), "no activation named 'rleu'"),
        (lambda x: static.nn.fc([x, x], 2, weight_attr=[None]), "2 inputs .* 1 weight_attr"),
        (lambda x: static.append_backward(x.sum()), "nothing trainable"),
        (lambda x: static.Executor().run(static.Program(), {}, [x]), "another program"),
        (lambda x: static.Executor().run(None, {"x": x}), "Feed the input 'x'"),
        (lambda x: static.Executor("tpu"), "no device 'tpu'"),
        (lambda x: static.CompiledProgram(static.Program()).with_data_parallel("x"), "named 'x'"),
        (lambda x: dpt.optimizer.SGD().step(), r"minimize\(loss\)"),
        (lambda x: (dpt.disable_static(), static.data("y", [1])), "enable_static"),
    ],
)
def test_mistakes_in_building(mistake, message):
    x = static.data("x", [-1, 3])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake(x)
