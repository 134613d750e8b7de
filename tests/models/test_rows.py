"""A model is batched only if no row of its inputs can change another row of its outputs."""

import contextlib
import json
import sqlite3

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from gpujobs.core.models import Interface, Port
from gpujobs_workers.runtime.models.rows.trial import Trial, TrialFailed
from gpujobs_workers.runtime.models.session import ModelSession
from gpujobs_workers.runtime.models.source import ModelSource
from tests.support.harness import Server, assert_same, eventually, read_multipart, refused, succeeded
from tests.support.models import POSITIVES, SQUARE, local_session, parse, step, store, upload

BEYOND_ANY_TRIAL = "most = ReduceMax<keepdims = 0>(x) limit = Constant<value_float = 1e9>() huge = Greater(most, limit)"
RUNNING_SUM = "axis = Constant<value_int = 0>() sums = CumSum<reverse = 1>(x, axis)"


def matrix_model(body):
    return f"(float[n, m] x) => (float[n, k] y) {{ {body} }}"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """One classifier, as ONNX Runtime's own tools quantize it dynamically and statically."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("quantized")
    model = parse("(float[n, 16] x) => (float[n, 4] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }")
    for name, shape in {"a": (16, 32), "b": (32, 4)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, "f4"), name))
    onnx.save(model, folder / "float.onnx")

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": random.standard_normal((64, 16), "f4")}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "static.onnx", Samples())
    return {kind: (folder / f"{kind}.onnx").read_bytes() for kind in ("dynamic", "static")}


def with_an_outlier():
    rows = np.random.default_rng(1).standard_normal((8, 1, 16), "f4")
    rows[0] *= 1000
    return rows


def answers(gpu, background, model_id, rows):
    sent = [background(gpu.send, step(model_id, "x", device="numpy"), x=row) for row in rows]
    return [read_multipart(each.result()) for each in sent]


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("y = Softmax<axis = 0>(x)", "Softmax node 'y' works across the rows"),
        ("t = Transpose(x) products = MatMul(x, t) y = MatMul(products, x)", "pairs each row with every other"),
        ("most = ReduceMax(x) y = Div(x, most)", "ReduceMax node 'most' gives one result for all rows"),
        (f"{BEYOND_ANY_TRIAL} minus = Neg(x) y = Where(huge, minus, x)", "ReduceMax"),
        (
            f"""{BEYOND_ANY_TRIAL} y = If(huge) <then_branch = a () => (float[n, m] p) {{ p = Neg(x) }},
                else_branch = b () => (float[n, m] q) {{ q = Abs(x) }}>""",
            "ReduceMax",
        ),
        (f"{RUNNING_SUM} y = Identity(sums)", "a row of 'y' changed"),
        (f"{RUNNING_SUM} noise = RandomNormalLike(x) y = Add(sums, noise)", "a row of 'y' changed"),
        ("rows = Shape<end = 1>(x) count = Cast<to = 1>(rows) y = Div(x, count)", "as it is alone"),
        ("one = Constant<value_ints = [1, 8]>() row = Reshape(x, one) y = Add(x, row)", "fails on every batch"),
    ],
    ids=["axis", "pairs", "reduction", "rare", "branch", "scan", "random", "size", "untried"],
)
def test_a_model_whose_rows_may_affect_each_other_cannot_be_batched(gpu, body, phrase):
    assert refused(upload(gpu, matrix_model(body), max_batch=4), "invalid_job", phrase)["field"] == "max_batch"
    assert upload(gpu, matrix_model(body)).status_code == 201


def test_nor_can_one_that_lists_its_weights_among_its_values_as_pytorch_does(gpu):
    body = f"p = MatMul(x, w)  {BEYOND_ANY_TRIAL.replace('(x)', '(p)')}  minus = Neg(p)  y = Where(huge, minus, p)"
    model = parse(f"(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {{1, 0, 0, 1}}> {{ {body} }}")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 2]))
    [reduction] = [node for node in model.graph.node if node.op_type == "ReduceMax"]
    reduction.attribute[0].i = 1  # A scalar's shape would be known without the operand's.
    refused(upload(gpu, model, max_batch=4), "invalid_job", "ReduceMax")


def test_nor_can_one_that_drops_rows(gpu):
    refused(upload(gpu, POSITIVES, max_batch=4), "invalid_job", "one row for each row")


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 1>(x)",
        "y = Log(x)",
        "y = RandomUniformLike(x)",
        "chance = Sigmoid(x) y = Bernoulli(chance)",
        "drawn = Multinomial<sample_size = 3>(x) y = Cast<to = 1>(drawn)",
        "ratio = Constant<value_float = 0.5>() on = Constant<value = bool {1}>() y = Dropout(x, ratio, on)",
        "at = Constant<value_int = 0>() row = Gather(x, at) size = Shape(row) z = ConstantOfShape(size) y = Add(x, z)",
    ],
    ids=["axis", "nan", "uniform", "bernoulli", "multinomial", "dropout", "shape"],
)
def test_a_model_that_keeps_its_rows_apart_can_be_batched(gpu, body):
    assert upload(gpu, matrix_model(body), max_batch=4).json()["unbatched_reason"] is None


@pytest.mark.parametrize("body", ["y = Identity(x)", "size = Constant<value_ints = [1, 7]>() y = Reshape(x, size)"])
def test_on_a_gpu_no_made_up_index_or_position_is_out_of_range(body):
    model, fed = parse(f"(int64[n, m] x) => (int64[] y) {{ {body} }}"), []
    session = ModelSession(ModelSource(model.SerializeToString()), None)
    interface = Interface((Port("x", "int64", ("n", "m")),), (Port("y", "int64", None),))
    with contextlib.suppress(TrialFailed):
        Trial(interface, lambda feed: fed.append(feed["x"]) or session.run_arrays(feed), is_on_gpu=True).mixing()
    assert {value for rows in fed for value in rows.flat} == {0, 1}
    assert max(rows.shape[1] for rows in fed) <= 512


def test_a_model_of_bfloat16_can_be_batched(gpu):
    widening = "(bfloat16[n] x) => (bfloat16[n] y) { wide = Cast<to = 1>(x) low = Neg(wide) y = Cast<to = 16>(low) }"
    assert gpu.data(step(store(gpu, widening, max_batch=4), [1, 2])) == [-1, -2]


def test_a_lack_of_memory_is_no_verdict_on_a_models_rows(gpu):
    greedy = """count = Constant<value_ints = [100000000000000]>() rank = Shape<end = 1>(x) size = Mul(count, rank)
        zeros = ConstantOfShape(size) zero = ReduceSum(zeros) y = Add(x, zero)"""
    refused(upload(gpu, matrix_model(greedy), max_batch=4, device="numpy"), "out_of_memory", "made-up rows")


@pytest.mark.parametrize("both", ["past_sequence_length + sequence_length", "total_sequence_length"])
def test_a_decoder_whose_mask_covers_its_past_can_be_batched(gpu, both):
    model = parse("""
        (float[n, past_sequence_length] past, float[n, sequence_length] new, float[n, m] mask) => (float[n, k] y) {
            present = Concat<axis = 1>(past, new)
            y = Mul(present, mask)
        }""")
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = both
    assert gpu.data(step(store(gpu, model, max_batch=4), [[1, 2]], [[3]], [[0, 1, 1]])) == [[0, 2, 3]]


def test_an_outputs_declared_rows_are_tested_and_not_believed(gpu, background):
    """LightGBM's exporter declares one label, whatever the number of rows."""
    labelling = "(float[n, 2] x) => (int64[1] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    model = store(gpu, labelling, max_batch=2, max_wait_ms=10_000)
    (record, [first]), (_, [second]) = answers(gpu, background, model, np.float32([[[0, 1]], [[1, 0]]]))
    assert (record["reports"][0]["batch"]["jobs"], first.tolist(), second.tolist()) == (2, [1], [0])
    assert gpu.http.get(f"/v2/models/{model}").json()["outputs"][0]["shape"] == [-1]
    classes = "(float[n] x) => (float[n] y, int64[2] classes) { y = Neg(x) classes = Constant<value_ints = [4, 7]>() }"
    refused(upload(gpu, classes, max_batch=2, device="numpy"), "invalid_job", "'classes' is not the same in a batch")


def test_a_model_that_was_judged_without_its_randomness_is_still_random(gpu):
    model = store(gpu, matrix_model("y = RandomNormalLike(x)"), max_batch=4)
    assert len(set(gpu.data(step(model, [[0] * 8]))[0])) == 8


def test_static_quantization_is_batched_and_dynamic_is_not(gpu, background, quantized):
    rows, dynamic = with_an_outlier(), local_session(quantized["dynamic"])
    alone = np.concatenate([dynamic.run(None, {"x": row})[0] for row in rows])
    assert (dynamic.run(None, {"x": rows[:, 0]})[0].argmax(1) != alone.argmax(1)).any()
    refused(upload(gpu, quantized["dynamic"], max_batch=8), "invalid_job", "DynamicQuantizeLinear", "static")

    model, static = store(gpu, quantized["static"], max_batch=8, max_wait_ms=10_000), local_session(quantized["static"])
    for row, (record, [y]) in zip(rows, answers(gpu, background, model, rows), strict=True):
        assert record["reports"][0]["batch"]["jobs"] == 8
        assert_same(y, static.run(None, {"x": row})[0])


def test_a_stored_model_that_mixes_rows_runs_unbatched_and_says_why(tmp_path, background, quantized):
    with Server(tmp_path, "--devices", "numpy") as gpu:
        store(gpu, quantized["dynamic"], "dynamic")
        store(gpu, SQUARE, "square")
    with contextlib.closing(sqlite3.connect(gpu.data_dir / "gpujobs.sqlite")) as database, database:
        unchecked = "json_set(json_remove(description, '$.rows_are_checked'), '$.settings', json(?))"
        database.execute(f"UPDATE models SET description = {unchecked}", [json.dumps({"max_batch": 8})])

    rows, local = with_an_outlier(), local_session(quantized["dynamic"])
    with Server(tmp_path, "--devices", "numpy") as gpu:

        def reason(model_id):
            return gpu.http.get(f"/models/{model_id}").json()["unbatched_reason"]

        def check_answers():
            for row, (record, [y]) in zip(rows, answers(gpu, background, "dynamic", rows), strict=True):
                assert record["reports"] == []
                assert_same(y, local.run(None, {"x": row})[0])

        check_answers()
        eventually(lambda: "one scale from all rows" in reason("dynamic") and reason("square") is None)
        check_answers()
        assert succeeded(gpu.post(step("square", [3])))["reports"][0]["batch"] == {"jobs": 1, "rows": 1}
        assert [line["model"] for line in gpu.log_lines("a model runs unbatched")] == ["dynamic"]
        refused(gpu.http.patch("/models/dynamic", json={"max_batch": 4}), "invalid_job", "one scale")
        assert succeeded(gpu.http.patch("/models/dynamic", json={"max_batch": None}))["unbatched_reason"] is None
