"""Calls that mean the same in dpt and in Paddle.

Run this file with Paddle 2.6's Python to record their values.
"""

import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parent / "recorded" / "calls.json"

_RANDOM = np.random.RandomState(0)
INPUTS = {
    "x": _RANDOM.uniform(-0.9, 0.9, (5, 3)).round(3),
    "y": _RANDOM.uniform(-0.9, 0.9, (5, 3)).round(3),
    "ids": np.array([2, 0, 2, 4, 2]),
    "columns": np.array([[1, 1], [0, 2], [2, 2], [1, 0], [0, 0]]),
}

SMALL = """
sinh(x), cosh(x), tan(x), asin(x), acos(x), atan(x), asinh(x), acosh(x + 2), atanh(x)
atan2(x, y), hypot(x, y), deg2rad(x), rad2deg(x), log2(x + 1), log10(x + 1)
bitwise_and(ids - 3, ids * 5), bitwise_or(ids - 3, ids * 5), (ids - 3) ^ (ids * 5), ~ids
prod(x), x.prod(1, True), prod(x, [0]), prod(ids + 1), cumprod(x, 1), cumprod(ids + 1, 0)
unstack(x, 1), meshgrid(x[:, 0], y[0]), moveaxis(x[:, None], [0, 1], [2, 0])
slice(x, [0, 1], [1, -2], [99, 3]), strided_slice(x, [1, 0], [2, 0], [-1, 5], [-1, 2])
unflatten(x, 1, [1, -1]), rot90(x), rot90(x, -1), broadcast_tensors([x[:, :1], y[0][None]])
diagonal(x), diagonal(x, -3), diagonal(x[:, None] * y[..., None], 1, 2, 1), trace(x, 1)
diag(x[:, 0]), diag(x[0], -1, 9), diag(x, 1), diagflat(x[0], 1), diag_embed(x, 1, 0, 2)[:, :2]
tril_indices(3, 2), triu_indices(3, 3, 1), logspace(0, 2, 3, dtype='float64')
median(x), median(x, 1, True), median(x[1:], 0)
nanmedian(where(y > 0.6, full_like(x, np.nan), x), 0)
quantile(x, 0.3, 1), quantile(x, [0, 0.4, 1], [0, 1], True), nanquantile(x, 0.7, 0)
kthvalue(x, 2), kthvalue(x, 4, 0, True), amax(x, 1), amin(x, keepdim=True)
searchsorted(sort(x, 1), y), bucketize(ids, arange(4), True, True), bucketize(x, sort(y[:, 0]))
nan_to_num(x), nansum(x, 1), nanmean(x, 0), fmax(x, y), fmin(x, y)
add_n([x, y, x]), trunc(3 * x), frac(3 * x), heaviside(trunc(2 * x), y), mod(ids - 3, ids + 1)
logit(abs(x), 0.125), logaddexp(x, y), count_nonzero(columns, 1), is_empty(x)
diff(x), diff(x, 1, 0, y[:1], y[:2]), cross(x, y), kron(x[:, :1], y[:1]), mv(x, y[0])
addmm(y[0], x, y[:3], 2.0, 0.5), inner(x, y[:2]), tensordot(x, y, [[0], [0]]), tensordot(x, y)
dist(x, y), dist(x, y, 0), dist(x, y, 3), dist(x, y, -np.inf), cdist(x, y[:2], 1)
cdist(x, y[:2]), cdist(x[None], y[:2], compute_mode='use_mm_for_euclid_dist')
""".strip().splitlines()

SCATTERS = """
scatter(x, ids, y), scatter(x, ids[:, None], y, overwrite=False), scatter(x, ids[1], y[0])
gather_nd(x, columns), gather_nd(x, ids[:, None]), index_sample(x, columns), take(x, columns - 1)
scatter_nd_add(x, columns, y[:, 0]), scatter_nd(ids[:, None], y, [6, 3]), take(x, ids * 9, 'wrap')
index_add(x, ids, 0, y), index_add(x, columns[0], 1, y[:, :2]), index_fill(x, columns[1], 1, 7.0)
index_put(x, (ids, columns[:, 0]), y[:, 0]), index_put(x, (ids, columns[:, 0]), y[0, 0], True)
[put_along_axis(x, columns, y[:, :2], 1, how) for how in ('assign', 'add', 'mul', 'mean', 'amin')]
[put_along_axis(x, columns, y[:, :2], 1, how, False) for how in ('multiply', 'mean', 'amax')]
put_along_axis(x, ids[:, None], y[0, :1], 0, 'add')
put_along_axis(x, columns[:2], y, 0, broadcast=False)
[getattr(geometric, f'segment_{how}')(x, sort(ids)) for how in ('sum', 'mean', 'max', 'min')]
geometric.send_u_recv(x, ids, columns[:, 0], 'max'), geometric.send_uv(x, y, ids, columns[:, 0])
geometric.send_ue_recv(x, y[:, :1], ids, columns[:, 0], 'mul', 'mean', 4)
""".strip().splitlines()

COUNTED = """
nonzero(x > 0), nonzero(columns, as_tuple=True), where(ids == 2), nonzero(x > 9)
masked_select(x, y > 0), x[y > 0] * y[y > 0], x[ids == 2], x[ids == 2, 1:], x[:, y[0] > 0]
x[ids == 2].mean(), x[y > 0].max(), x[x > 0][x[x > 0] < 0.5]
unique(ids, True, True, True), unique(x), unique(columns // 2, True, True, True, 0, 'int32')
unique_consecutive(columns, True, True), unique_consecutive(columns // 3, True, True, 0)
bincount(ids), bincount(ids, x[:, 0], 7), repeat_interleave(x, ids, 0)
nn.functional.sequence_mask(ids), nn.functional.sequence_mask(columns * 2, 3, 'float64')
nn.functional.sequence_mask(columns, ids.max().astype('int32'), 'bool')
""".strip().splitlines()

GROUPS = {"small": SMALL, "scatters": SCATTERS, "counted": COUNTED}


def results_of(line, library, tensors):
    def flat(item):
        return [x for part in item for x in flat(part)] if type(item) in (list, tuple) else [item]

    return flat(eval(line, {**vars(library), "np": np, **dict(zip(INPUTS, tensors, strict=True))}))


if __name__ == "__main__":
    import paddle

    def recorded(line):
        results = results_of(line, paddle, map(paddle.to_tensor, INPUTS.values()))
        return [
            [x.numpy().dtype.name, x.shape, (x.numpy() * 1).round(8).ravel().tolist()]
            for x in results
        ]

    lines = [line for group in GROUPS.values() for line in group]
    entries = [f"{json.dumps(line)}: {json.dumps(recorded(line))}" for line in lines]
    RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
