"""Mixed precision in steps, for any device and number of workers. As a script, it runs them."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn
from dpt.amp import GradScaler, auto_cast
from dpt.nn import functional as F
from dpt.static import BuildStrategy


def rounded(x, dtype):
    return np.asarray(x).astype(dpt.zeros([], dtype).dtype).astype("float64")


def products_round_their_operands_and_gradients_stay_in_float32():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(2, 7, 16)).astype("float32")
    for dtype, unit in (("bfloat16", 2**-7), ("float16", 2**-10)):
        layer = nn.Linear(16, 16)

        @dpt.data_parallel
        def step(x, weights, layer=layer, dtype=dtype):
            with auto_cast(dtype=dtype):
                y = layer(x)
            (y * weights).sum().backward()
            return y

        y = step(x, weights)
        assert (y.dtype.name, layer.weight.grad.dtype) == (dtype, "float32")
        exact = rounded(x, dtype) @ rounded(layer.weight, dtype)
        assert_allclose(rounded(y, dtype), exact, rtol=unit, atol=1e-6)
        # Far closer than 16 bits could be, if the workers' parts were rounded before their sum.
        gradient = rounded(x, dtype).T @ rounded(weights, dtype)
        assert_allclose(layer.weight.grad, gradient, atol=2e-6)
        assert_allclose(layer.bias.grad, rounded(weights, dtype).sum(0), atol=2e-6)


def an_overflow_on_one_worker_skips_the_step_on_all():
    random = np.random.default_rng(1)
    x, y = random.normal(size=(6, 4)).astype("float32"), random.integers(0, 3, 6)
    poisoned = x.copy()
    poisoned[-1] = 1e6  # beyond float16
    runs = []
    for batches in ([x, x, x], [x, poisoned, x, x]):
        dpt.seed(0)
        model = nn.Linear(4, 3)
        optimizer = dpt.optimizer.Adam(0.1, parameters=model.parameters())
        scaler = GradScaler(init_loss_scaling=256, incr_every_n_steps=2)

        @dpt.data_parallel
        def step(x, y, model=model, optimizer=optimizer, scaler=scaler):
            with auto_cast():
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()

        scales = []
        for batch in batches:
            step(batch, y)
            scales.append(scaler.state_dict()["scale"])
        runs.append((scales, model.weight.numpy()))
    assert [scales for scales, _ in runs] == [[256, 512, 512], [256, 128, 128, 256]], runs
    assert_array_equal(runs[0][1], runs[1][1])  # scaling by a power of two is exact


def gradients_travel_in_16_bits_on_request():
    x = np.arange(1, 7, dtype="float32").reshape(6, 1) + 2.0**-12
    weight = dpt.to_tensor([0.0], stop_gradient=False)
    optimizer = dpt.optimizer.SGD(1, [weight])

    @dpt.data_parallel(build_strategy=BuildStrategy(gradient_dtype="bfloat16"))
    def step(x):
        optimizer.minimize((x * weight).sum())
        optimizer.clear_grad()

    step(x)
    is_sent = dpt.distributed.get_world_size() > 1
    assert weight.item() == (-21 if is_sent else -x.sum())
    assert ("all_reduce: 2 bytes" in step.explain()) == is_sent


CASES = [
    products_round_their_operands_and_gradients_stay_in_float32,
    an_overflow_on_one_worker_skips_the_step_on_all,
    gradients_travel_in_16_bits_on_request,
]

if __name__ == "__main__":
    for case in CASES:
        case()
