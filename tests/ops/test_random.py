import math

import numpy as np
import pytest

import dpt

COUNT = 50_000


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: dpt.rand([COUNT]), lambda x: x),
        (lambda: dpt.uniform([COUNT], "float64", 2, 6), lambda x: (x - 2) / 4),
        (lambda: dpt.randn([COUNT]), normal_cdf),
        (lambda: dpt.normal(3, 2, [COUNT]), lambda x: normal_cdf((x - 3) / 2)),
        (lambda: dpt.normal(dpt.full([COUNT], 3)), lambda x: normal_cdf(x - 3)),
    ],
)
def test_distribution(draw, cdf):
    first, second = draw().numpy(), draw().numpy()
    distance = np.abs(cdf(np.sort(first)) - np.arange(COUNT) / COUNT).max()
    assert distance < 1.95 / math.sqrt(COUNT)  # Kolmogorov-Smirnov, at a level of 0.001
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / math.sqrt(COUNT)


def test_randint_is_even_over_its_range():
    values, counts = np.unique(dpt.randint(-2, 3, [COUNT]).numpy(), return_counts=True)
    assert values.tolist() == [-2, -1, 0, 1, 2]
    assert np.abs(counts - COUNT / 5).max() < 4 * math.sqrt(COUNT * 0.2 * 0.8)


def test_rand_never_rounds_up_to_one():
    assert dpt.rand([COUNT], "float16").max() < 1


def test_an_element_depends_on_the_seed_the_draw_and_its_index():
    def second_draw(seed, first_shape, shape):
        dpt.seed(seed)
        dpt.randn(first_shape)
        return dpt.rand(shape).flatten().tolist()[:6]

    assert second_draw(1, [2], [2, 3]) == second_draw(1, [9, 9], [50]) != second_draw(2, [2], [6])


def noisy(x):
    x = dpt.to_tensor(x)
    return x + dpt.rand(x.dims), dpt.randint(0, 1000, x.dims), dpt.randn(x.dims), dpt.rand([])


def three_calls(function):
    dpt.seed(5)
    draws = [function(np.zeros((rows, 3), "float32")) for rows in (5, 5, 2)]
    return [np.asarray(draw).tolist() for call in draws for draw in call]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_step_draws_what_eager_code_does(monkeypatch, workers):
    monkeypatch.setenv("CPU_NUM", str(workers))
    step = dpt.data_parallel(noisy)
    assert (three_calls(step), dpt.rand([]).item()) == (three_calls(noisy), dpt.rand([]).item())
    assert "all_gather" in step.explain() or workers == 1  # the results were computed in shards


def test_a_static_program_draws_what_eager_code_does():
    expected = three_calls(noisy)
    dpt.enable_static()
    results = list(noisy(dpt.static.data("x", [-1, 3])))
    executor = dpt.static.Executor()
    assert three_calls(lambda x: executor.run(feed={"x": x}, fetch_list=results)) == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dpt.randn([1], "int64"), TypeError, "randint"),
        (lambda: dpt.randint(3, 3), ValueError, "low < high"),
        (lambda: dpt.randint(0, 1000, [1], "uint8"), ValueError, "holds 0 to 999"),
        (lambda: dpt.seed(2**64), ValueError, "64 bits"),
    ],
)
def test_bad_input_leaves_the_counter_alone(call, error, message):
    expected = dpt.rand([]).item()
    dpt.seed(0)
    with pytest.raises(error, match=message):
        call()
    assert dpt.rand([]).item() == expected
