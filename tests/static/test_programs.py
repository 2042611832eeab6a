import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import static
from dpt.nn.initializer import Constant

X = np.arange(6, dtype="float32").reshape(3, 2)


def value_of(name, scope=None):
    return np.array((scope or static.global_scope()).find_var(name).get_tensor())


def test_program_guard_nests_and_restores_after_an_error():
    outer, startup = static.default_main_program(), static.default_startup_program()
    inner = static.Program()
    with pytest.raises(KeyError), static.program_guard(inner):
        static.data("a", [1])
        assert static.default_startup_program() is startup
        raise KeyError
    static.data("b", [1])
    assert [x.name for x in inner.list_vars()] == ["a"]
    assert [x.name for x in outer.list_vars()] == ["b"]


def test_str_shows_ops_shapes_and_types():
    dpt.tanh(static.nn.fc(static.data("x", [5, 2], "float64"), 3))
    text = str(static.default_main_program())
    for part in ("x: float64[5, 2]", "fc_0.w_0: float64[2, 3]", "matmul(", "float64[5, 3] = tanh("):
        assert part in text


def test_feed_and_fetch_by_variable_or_name(runner):
    x = static.data("x", [None, 2])
    y = x * 2
    run = runner()
    for feed in ({"x": X}, {x: X.tolist()}, {"x": dpt.Tensor(X)}):
        assert_array_equal(run(feed, [y, y.name, "x"]), [2 * X, 2 * X, X])
    assert_array_equal(run({"x": X}, y), [2 * X])
    assert run({"x": X}) == []
    assert isinstance(run({"x": X}, [y], return_numpy=False)[0], dpt.Tensor)


def test_a_fetch_is_the_callers_own(runner, start):
    x, w = static.data("x", [-1, 2]), static.create_parameter([2], "float32", attr=Constant(1))
    y = x * w
    start()
    run = runner()
    first, weights = run({"x": X}, [y, w])
    weights += 1
    run({"x": X + 1}, [y, w])
    assert_array_equal(first, X)
    assert_array_equal(value_of(w.name), [1, 1])


def test_an_input_that_no_fetch_needs_may_be_left_out(runner):
    x, other = static.data("x", [-1, 2]), static.data("other", [-1, 2])
    total, _ = x.sum(), x + other
    assert runner()({"x": X}, [total]) == [15]


def test_gradients_are_fetched_by_name(runner, start):
    x = static.data("x", [-1, 2])
    x.stop_gradient = False
    w = static.create_parameter([2], "float32", "w", default_initializer=Constant(3))
    hidden = x * w
    ((parameter, gradient),) = static.append_backward((hidden**2).mean())
    assert parameter is w and gradient.name == "w@GRAD"
    start()
    found = runner()({"x": X}, ["x@GRAD", f"{hidden.name}@GRAD", gradient])
    for got, expected in zip(found, (3 * X, X, (X * X).sum(0)), strict=True):
        assert_allclose(got, expected, rtol=1e-6)


def test_append_backward_chooses_parameters():
    hidden = static.nn.fc(static.data("x", [-1, 2]), 2)
    loss = static.nn.fc(hidden, 1).mean()

    def names(**options):
        return [p.name for p, _ in static.append_backward(loss, **options)]

    assert names(parameter_list=["fc_0.b_0"]) == ["fc_0.b_0"]
    assert names(no_grad_set={hidden}) == ["fc_1.w_0", "fc_1.b_0"]
    for option in ("parameter_list", "no_grad_set"):
        with pytest.raises(ValueError, match="fc_9"):
            names(**{option: ["fc_9.w_0"]})


def test_gradients_of_gradients(runner):
    x = static.data("x", [-1, 2])
    x.stop_gradient = False
    (first,) = static.gradients(x**3, x)
    (second,) = static.gradients(first, x)
    assert_allclose(runner()({"x": X}, [first, second]), [3 * X**2, 6 * X], rtol=1e-6)


def test_a_test_clone_shares_weights_and_does_not_train(runner, start):
    loss = static.nn.fc(static.data("x", [-1, 2]), 1, weight_attr=Constant(1)).mean()
    dpt.optimizer.SGD(0.5).minimize(loss)
    train, test = runner(), runner(static.default_main_program().clone(for_test=True))
    start()
    losses = [run({"x": X}, [loss])[0] for run in (test, test, train, test)]
    assert_allclose(losses, [5, 5, 5, 5 - 0.5 * (2**2 + 3**2 + 1)], rtol=1e-6)


def test_a_test_clone_keeps_ops_that_came_after_minimize(runner, start):
    w = static.create_parameter([], "float32", attr=Constant(2))
    total = static.data("x", [-1, 2]).sum()
    _, ((_, gradient),) = dpt.optimizer.Momentum(1).minimize(total * w)
    later, norm = total + w, gradient.abs()
    test = runner(static.default_main_program().clone(for_test=True))
    start()
    assert test({"x": X}, [later, w]) == test({"x": X}, [later, w.name]) == [17, 2]
    assert runner()({"x": X}, [later, norm]) == [2, 15]
    with pytest.raises(RuntimeError, match="another program"):
        test({"x": X}, [norm])


def test_stop_gradient_holds_for_earlier_uses():
    hidden = static.nn.fc(static.data("x", [-1, 2]), 2)
    loss = static.nn.fc(hidden, 1).mean()
    hidden.stop_gradient = True
    assert [p.name for p, _ in static.append_backward(loss)] == ["fc_1.w_0", "fc_1.b_0"]


def test_an_op_does_not_take_an_inputs_name():
    assert dpt.tanh(static.data("tanh_1", [2])).name != "tanh_1"


def test_a_layers_buffer_lasts_from_run_to_run(runner, start):
    layer, x = dpt.nn.Layer(), static.data("x", [-1, 2])
    layer.register_buffer("seen", dpt.ones([]) * 2)
    layer.seen += x.sum()
    with pytest.raises(TypeError, match=r"seen\.set_value"):
        layer.seen = layer.seen + 1
    with pytest.raises(ValueError, match="must start from constants"):
        layer.register_buffer("other", x.sum())
    assert not hasattr(layer, "other")
    start()
    run = runner()
    run({"x": X}), run({"x": X})
    assert layer.state_dict()["seen"].item() == 32
    start()
    assert layer.seen.item() == 2


def test_a_clone_grows_apart():
    x = static.data("x", [2])
    main = static.default_main_program()
    before = str(main)
    with static.program_guard(main.clone()):
        y = x + 1
        assert_array_equal(static.Executor().run(None, {"x": X[0]}, [y]), [[1, 2]])
    assert str(main) == before


def test_a_compiled_program_sees_ops_added_later(runner, start):
    total = static.create_global_var([], 0, "float32", persistable=True)
    x = static.data("x", [-1, 2])
    start()
    run = runner()
    run({"x": X})
    dpt.assign(total + x.sum(), total)
    run({"x": X})
    assert value_of(total.name) == 15


def test_assign_makes_a_new_version(runner, start):
    x = static.data("x", [-1, 2])
    kept = static.create_global_var([], 1, "float32", persistable=True)
    passing = static.create_global_var([], 1, "float32", name="passing")
    before = kept * 1
    for variable in (kept, passing):
        dpt.assign(variable + x.sum(), output=variable)
    start()
    run = runner()
    assert run({"x": X}, [before, kept, "passing"]) == [1, 16, 16]
    assert run({"x": X}, [before, kept, passing]) == [16, 31, 16]


def test_one_program_serves_several_scopes(runner):
    count = static.create_global_var([1], 0, "float32", persistable=True)
    dpt.assign(count + static.data("x", [-1, 2]).sum(), count)
    run, scopes = runner(), [static.Scope(), static.Scope()]
    for scope in scopes:
        static.Executor().run(static.default_startup_program(), scope=scope)
    for position in (0, 1, 0):
        run({"x": X}, scope=scopes[position])
    assert [value_of(count.name, scope) for scope in scopes] == [30, 15]
    assert static.global_scope().find_var(count.name) is None


def test_weights_set_between_runs_take_effect(runner, start):
    y = static.nn.fc(static.data("x", [-1, 2]), 1, weight_attr=Constant(1)).sum()
    start()
    run = runner()
    assert run({"x": X}, [y]) == [15]
    static.global_scope().find_var("fc_0.w_0").get_tensor().set([[2], [2]], dpt.CPUPlace())
    assert run({"x": X}, [y]) == [30]
    start()
    assert run({"x": X}, [y]) == [15]


def test_a_scope_variable_is_set_on_its_place_or_not_at_all(start):
    static.create_global_var([1], 1, "float32", persistable=True, name="v")
    start()
    with pytest.raises(ValueError, match="no device 'abacus:0'"):
        static.global_scope().find_var("v").set([2], dpt.CustomPlace("abacus"))
    assert value_of("v") == [1]


def test_a_block_shows_variables_and_ops():
    x, n = static.data("x", [-1, 2]), static.data("n", [1], "int32")
    dpt.tile(x, [1, n])
    block = static.default_main_program().global_block()
    assert block.has_var("x") and not block.has_var("y")
    assert block.ops.index(block.ops[-1]) == len(block.ops) - 1
    plain, variable = block.ops[-1].all_attrs()["repeat_times"]
    assert (block.ops[-1].type, plain, variable.name) == ("tile", 1, "n")
    assert static.Executor().run(feed={"n": [3]}, fetch_list=[variable]) == [3]


def test_shape_gives_the_sizes_that_a_feed_decides(runner):
    rows, columns = dpt.shape(static.data("x", [-1, 2]))
    (ones,) = runner()({"x": X}, [dpt.ones([rows * 2, columns])])
    assert ones.shape == (6, 2)


def test_a_startup_program_can_be_compiled_and_fetched_from(runner):
    w = static.create_parameter([2], "float32", attr=Constant(4))
    assert_array_equal(runner(static.default_startup_program())({}, [w]), [[4, 4]])
    assert_array_equal(value_of(w.name), [4, 4])


def test_programs_with_one_startup_program_share_its_first_values(start):
    for initializer in (Constant(7), None):
        with static.program_guard(static.Program()), dpt.unique_name.guard():
            static.nn.fc(static.data("x", [-1, 2]), 1, weight_attr=initializer)
    start()
    assert_array_equal(value_of("fc_0.w_0"), [[7], [7]])


def test_random_seed_decides_first_weights(start):
    static.nn.fc(static.data("x", [-1, 2]), 3)

    def first_weights(seed):
        static.default_startup_program().random_seed = seed
        start()
        return value_of("fc_0.w_0").tolist()

    assert first_weights(5) == first_weights(5) != first_weights(6)
    assert first_weights(0) != first_weights(0)


def test_random_seed_starts_a_stream_in_each_scope(runner):
    noisy = static.data("x", [3, 2]) + dpt.rand([3, 2])
    static.default_main_program().random_seed = 9
    run = runner()
    streams = [
        [run({"x": X}, [noisy], scope=scope)[0] for _ in range(2)]
        for scope in (static.Scope(), static.Scope())
    ]
    dpt.disable_static()
    dpt.seed(9)
    expected = [X + dpt.rand([3, 2]).numpy() for _ in range(2)]
    assert_array_equal(streams, [expected, expected])


def test_random_seed_does_not_repeat_an_epochs_order(start):
    y = static.nn.fc(static.data("x", [-1, 1]), 1) + dpt.rand([1])
    static.default_main_program().random_seed = static.default_startup_program().random_seed = 3
    start()
    loader = dpt.io.DataLoader(np.arange(12.0).reshape(12, 1), batch_size=12, shuffle=True)
    orders = [
        static.Executor().run(None, {"x": x}, ["x", y])[0].tolist()
        for _ in range(2)
        for x in loader
    ]
    assert orders[0] != orders[1]


def test_fc_flattens_and_adds_its_inputs(runner, start):
    a, b = static.data("a", [-1, 3, 2, 2]), static.data("b", [-1, 3, 5])
    y = static.nn.fc([a, b], 4, 2, bias_attr=Constant(0.5), activation="tanh", name="top")
    assert y.shape == [-1, 3, 4]
    start()
    rng = np.random.default_rng(0)
    feed = {"a": rng.normal(size=(2, 3, 2, 2)), "b": rng.normal(size=(2, 3, 5))}
    total = feed["a"].reshape(2, 3, 4) @ value_of("top.w_0") + feed["b"] @ value_of("top.w_1")
    assert_allclose(runner()(feed, [y])[0], np.tanh(total + 0.5), atol=1e-6)


def test_parameters_of_one_name_are_tied():
    x = static.data("x", [-1, 2])
    for _ in range(2):
        x = static.nn.fc(x, 2, weight_attr="tied", bias_attr=False)
    assert [p.name for p in static.default_main_program().all_parameters()] == ["tied"]
    with pytest.raises(ValueError, match=r"'tied' is float32\[2, 2\]"):
        static.nn.fc(x, 3, weight_attr="tied")


def test_places_set_the_worker_count():
    y = static.data("x", [-1, 2]).sum()
    compiled = static.CompiledProgram(static.default_main_program())
    compiled.with_data_parallel(y.name, places=static.cpu_places(3))
    assert static.Executor("cpu").run(compiled, {"x": X}, [y]) == [15]
    assert "rows dealt 1 + 1 + 1" in compiled.explain()


def test_unique_name_guard_restarts_and_resumes():
    assert dpt.unique_name.generate("a") == "a_0"
    with dpt.unique_name.guard("inner/"):
        assert dpt.unique_name.generate("a") == "inner/a_0"
    assert dpt.unique_name.generate("a") == "a_1"
