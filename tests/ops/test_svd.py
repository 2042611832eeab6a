import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt.linalg import svd
from dpt.testing import check_grad, check_output

SHAPES = [(5, 4, 2), (2, 4), (3, 3), (2, 0, 2, 3), (1, 1)]


def matrices(shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("full_matrices", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_factors_are_orthonormal_and_make_the_matrix(shape, full_matrices):
    x, rank = matrices(shape), min(shape[-2:])
    u, s, vh = (factor.numpy() for factor in svd(x, full_matrices))
    expected = np.linalg.svd(x, full_matrices)
    assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape)
    assert_allclose(s, expected.S, 1e-12, strict=True)
    assert_allclose(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], x, 0, 1e-12)
    for gram in (u.mT @ u, vh @ vh.mT):
        assert_allclose(gram - np.eye(gram.shape[-1]), 0, 0, 1e-12)
    assert (u.max(-2) > -u.min(-2)).all()


def test_all_modes_agree():
    dtypes = ["float16", "float32"]
    check_output(svd, [matrices((5, 4, 2))], lambda x: svd(x), dtypes=dtypes)
    check_grad(svd, [matrices((3, 2, 3))], dtypes=["float64"], modes=["any_batch", "sharded"])


def test_batches_stay_sharded_and_a_nan_stays_in_its_matrix(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    x = matrices((5, 3, 2))
    step = dpt.data_parallel(lambda x: svd(x)[1].sum())
    assert_allclose(step(x), np.linalg.svd(x).S.sum())
    assert "gather" not in step.explain()
    x[4, 0, 0] = np.nan
    for factor in dpt.data_parallel(svd)(x):
        assert np.isnan(factor.numpy()[4]).all()
        assert np.isfinite(factor.numpy()[:4]).all()


def test_what_has_no_decomposition_or_no_gradient_is_refused():
    with pytest.raises(ValueError, match=r"svd: shape \[3\] is not that of matrices"):
        svd(np.ones(3))
    u, _, _ = svd(dpt.to_tensor(matrices((3, 2)), stop_gradient=False), full_matrices=True)
    with pytest.raises(ValueError, match="Use full_matrices=False"):
        u.sum().backward()
