"""What is rewritten for the CUDA provider. The graphs are checked on a CPU, and the answers on every device."""

import numpy as np
import pytest
from onnx.parser import parse_function

from gpujobs_workers.runtime.models.rewrites.cuda import rewrite_for_cuda
from tests.support.harness import assert_same
from tests.support.models import SPIN_EACH, parse, run_locally, store

NUMPY = {"float": "f4", "double": "f8", "int64": "i8"}
EXTREMES = {
    name: [[-np.inf] * 3, [-np.inf, limits.min, -np.inf], [np.inf, 1, 2], [0, limits.smallest_subnormal, 0]]
    for name, limits in [("float", np.finfo("f4")), ("double", np.finfo("f8"))]
} | {"int64": [[2**63 - 3, 2**63 - 1, -(2**63)], [2**60 + 4095, 2**60 + 4097, 2**60 + 4096], [-1, -4095, 1], [7, 7, 7]]}
MATRIX = "(float[n, m] x) => (float[a, b] y)"
SIZES = "shape = Shape(x)  sizes = Cast<to = 1>(shape)"
X = np.float32([[-1, -2], [-3, -4], [-5, -6]])


def calling(ports, function):
    """A model that is one call of the function `f`."""
    model = parse(f"{ports} {{ y = own.f(x) }}")
    model.functions.append(parse_function(f'<domain: "own", opset_import: ["" : 21]> f {function}'))
    model.opset_import.add(domain="own", version=1)
    return model


def rewritten(model):
    return rewrite_for_cuda(model.SerializeToString()).proto


def assert_gives(gpu, runner, model, x, expected):
    assert_same(run_locally(rewritten(model), x=x)["y"], expected)
    assert_same(gpu.run("onnx", x, model=store(gpu, model, device=runner), device=runner), expected)


def assert_means_the_same(model, *, is_changed, **inputs):
    original = model.SerializeToString()
    assert (rewritten(model) != original) == is_changed
    assert_same(run_locally(rewritten(model), **inputs)["y"], run_locally(original, **inputs)["y"])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("op", "reference"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
@pytest.mark.parametrize("dtype", EXTREMES)
def test_the_extremes_of_extreme_values_are_exact(gpu, runner, dtype, op, reference, axis):
    x = np.array(EXTREMES[dtype], NUMPY[dtype])
    x = np.moveaxis(np.concatenate([x, ~x if dtype == "int64" else -x]), 1, axis).copy()
    function = f"(x) => (y) {{ axes = Constant<value_ints = [{axis}]>()  y = {op}<keepdims = 0>(x, axes) }}"
    assert_gives(gpu, runner, calling(f"({dtype}[n, m] x) => ({dtype}[k] y)", function), x, reference(x, axis))


@pytest.mark.parametrize(("op", "identity"), [("ReduceMax", -(2**63)), ("ReduceMin", 2**63 - 1)])
def test_the_extreme_of_no_integers_is_the_furthest_from_it(gpu, runner, op, identity):
    model = parse(f"(int64[n] x) => (int64[1] y) {{ y = {op}(x) }}")
    assert_gives(gpu, runner, model, np.zeros(0, "i8"), np.array([identity]))


@pytest.mark.parametrize(("length", "value"), [(1000, 100), (100_000, 2**-10)])
def test_the_mean_of_many_halves_neither_overflows_nor_vanishes(gpu, runner, length, value):
    function = "(x) => (y) { last = Constant<value_ints = [1]>()  y = ReduceMean(x, last) }"
    model = calling("(float16[n, m] x) => (float16[n, 1] y)", function)
    assert rewrite_for_cuda(model.SerializeToString()).needs_deterministic_kernels
    assert_gives(gpu, runner, model, np.full((4, length), value, "f2"), np.full((4, 1), value, "f2"))


def test_a_mean_of_floats_keeps_the_quick_kernels():
    assert not rewrite_for_cuda(parse(f"{MATRIX} {{ y = ReduceMean(x) }}").SerializeToString())[1]


def test_a_loop_can_go_round_as_often_as_the_row_that_it_carries_says(gpu, runner):
    model = parse(SPIN_EACH.replace("b = Identity(a)", "b = Neg(a)"))
    assert rewritten(model) != model.SerializeToString()
    assert_gives(gpu, runner, model, np.array([1, 0, 3, 2, -5]), np.array([-1, 0, -3, 2, -5]))


def test_a_functions_defaults_still_hold():
    body = "leaked = LeakyRelu<alpha: float = @slope>(x)  y = ReduceMax(leaked)"
    assert_means_the_same(calling(MATRIX, f"<slope: float = 0.5> (x) => (y) {{ {body} }}"), is_changed=True, x=X)


@pytest.mark.parametrize("opset", [7, 8, 11, 13, 18])
def test_an_old_opset_gets_only_nodes_that_it_has(opset):
    model = parse("(double[n, m] x) => (double[a, b] y) { y = ReduceMax(x) }")
    model.opset_import[0].version = opset
    assert_means_the_same(model, is_changed=opset > 7, x=X.astype("f8"))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("dtype", "number"), [("float", "-0.0"), ("int64", 2**63 - 1), ("int64", -(2**63))])
def test_a_single_number_from_a_shape_keeps_its_value(dtype, number, rank):
    model = parse(f"""({dtype}[n, m] x) => ({dtype}[n, m] y)
        <int64{"[1]" * rank} zero = {{0}}, {dtype} number = {{{number}}}, {dtype} one = {{1}}> {{
        shape = Shape(x)  rows = Gather(shape, zero)  has_rows = Greater(rows, zero)  by = Where(has_rows, number, one)
        y = Div(x, by) }}""")
    x = np.array([[2**63 - 1, -(2**63)]], NUMPY[dtype])
    assert_means_the_same(model, is_changed=True, x=x)


def test_a_default_that_a_job_can_replace_does_not_make_a_vector_a_single_number():
    model = parse(f"""(float[n, m] x, int64[1] end) => (float[n, m] y) <int64[1] end = {{1}}, int64[1] start = {{0}}> {{
        {SIZES}  some = Slice(sizes, start, end)  y = Mul(x, some) }}""")
    assert_means_the_same(model, is_changed=False, x=X, end=np.array([2]))


def test_nor_do_sizes_that_are_declared_as_negative():
    model = parse("""(float[-1, -1] x) => (float[n] y) <int64[1] all = {-1}> {
        flat = Reshape(x, all)  shape = Shape(flat)  twos = ConstantOfShape<value = float[1] {2}>(shape)
        y = Mul(flat, twos) }""")
    assert_means_the_same(model, is_changed=False, x=X)
