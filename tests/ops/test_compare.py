"""`compare`: ok, mismatches, max_abs_error and first_mismatch."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import refused

pytestmark = pytest.mark.many_kernels

NAN, INF = math.nan, math.inf


def compare(gpu, computer, actual, expected, dtype="float32", **tolerances):
    tensors = [each if isinstance(each, np.ndarray) else np.array(each, dtype) for each in (actual, expected)]
    for each in tensors:
        if each.dtype.name not in computer["dtypes"]:
            pytest.skip(f"no {each.dtype.name}")
    results = gpu.run("compare", *tensors, device=computer["id"], **tolerances)
    assert [each.shape for each in results] == [()] * 4
    assert [each.dtype.kind for each in results] == ["b", "i", "f", "i"]
    return tuple(each.item() for each in results)


def test_mismatches_are_counted_and_the_first_is_found_in_c_order(gpu, computer):
    expected = np.random.default_rng(0).normal(size=(300, 70)).astype("f4")
    actual = expected * np.float32(1 + 2e-5)
    assert compare(gpu, computer, actual, expected) == (True, 0, abs(actual - expected).max(), -1)
    actual[200, 3] += 0.5
    actual[100, 60] -= 2
    found = compare(gpu, computer, np.asfortranarray(actual), expected)
    assert found == (False, 2, abs(actual - expected).max(), 100 * 70 + 60)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [(NAN, 1, NAN), (1, NAN, NAN), (NAN, INF, NAN), (INF, -INF, INF), (3e38, INF, INF), (INF, 3e38, INF)],
)
def test_no_tolerance_lets_a_non_finite_value_pass_for_another(gpu, computer, actual, expected, error):
    found = compare(gpu, computer, [0, actual, 0], [0, expected, 0], rtol=1e30, atol=1e300)
    np.testing.assert_equal(found, (False, 1, error, 1))


def test_non_finite_values_match_themselves_and_loosen_nothing(gpu, computer):
    assert compare(gpu, computer, [NAN, INF, -INF, -0.0], [NAN, INF, -INF, 0]) == (True, 0, 0, -1)
    assert compare(gpu, computer, [NAN, INF, 1.5], [NAN, INF, 1]) == (False, 1, 0.5, 2)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1, 3e37])
def test_default_tolerances_follow_the_references_scale(gpu, computer, scale):
    expected = np.array([3, -5, 0, 9] * 10, "f4") * np.float32(scale)
    assert compare(gpu, computer, expected + np.float32(scale * 1e-4), expected)[:2] == (True, 0)
    assert compare(gpu, computer, np.zeros(40, "f4"), expected)[:2] == (False, 30)


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [("float16", 2e-3, 3e-2), (ml_dtypes.bfloat16, 2e-2, 0.2), ("float64", 1e-13, 1e-9), ("complex64", 1e-5, 1e-3)],
)
def test_default_tolerances_follow_the_coarser_dtype(gpu, computer, dtype, near, far):
    actual = np.array([1 + near, 1 + far]).astype(dtype)
    assert compare(gpu, computer, actual, np.ones(2))[1::2] == (1, 1)


def test_stated_tolerances_are_numpys(gpu, computer):
    actual, expected = np.random.default_rng(1).normal(size=(2, 1000)).astype("f4")
    wrong = ~np.isclose(actual, expected, rtol=0.5, atol=0.25)
    assert compare(gpu, computer, actual, expected, rtol=0.5, atol=0.25)[1::2] == (wrong.sum(), wrong.argmax())
    assert compare(gpu, computer, [1 + 2e-7, 1], [1, 1], rtol=0)[:2] == (False, 1)


def test_integers_are_exact(gpu, computer):
    assert compare(gpu, computer, [5, 2**62 + 1, 7], [5, 2**62, 7], "int64") == (False, 1, 1, 1)
    assert compare(gpu, computer, [0, 2**63 - 1, 3], [0, -(2**63), 1], "int64", atol=2) == (False, 1, 2.0**64, 1)
    assert compare(gpu, computer, [127, -3], [-128, 2], "int8") == (False, 2, 255, 0)


def test_empty_tensors_scalars_and_bare_values(gpu, computer):
    assert compare(gpu, computer, np.empty((0, 3), "f4"), np.empty((0, 3), "f4")) == (True, 0, 0, -1)
    assert compare(gpu, computer, 2, 3) == (False, 1, 1, 0)
    results = gpu.run("compare", np.array([True, False, True]), True, device=computer["id"])
    assert [each.item() for each in results] == [False, 1, 1, 1]


def test_a_column_does_not_pass_for_a_row(gpu):
    refused(gpu.post(op="compare", inputs=[[[1], [1]], [1, 1]]), "invalid_job", "need (2, 1) or a scalar")
    refused(gpu.post(op="compare", inputs=[1, 1], rtol=-1), "invalid_job", "rtol")
