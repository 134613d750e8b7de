"""Convolutions that are written as matrix products. Only a GPU gains by that, but a CPU can check the graphs."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from gpujobs.core.errors import BuildFailed, OutOfMemory
from gpujobs.core.graph import ModelStep, TensorType
from gpujobs_workers.ipc.messages import Run
from gpujobs_workers.runtime.context import Layout, RunContext
from gpujobs_workers.runtime.models import LoadedModels, variants
from gpujobs_workers.runtime.models.rewrites.convolutions import Convolutions, write_as_products
from tests.support.models import parse, run_locally, store

CHANNELS = 64
IMAGES = f"(float[n, {CHANNELS}, height, width] x) => (float[n, 5, down, across] y)"
PADDED = "Conv<pads = [1, 1, 1, 1]>"
NORMALIZED = "BatchNormalization<epsilon = 0.5>(c, scale, shift, mean, variance)"
# Before opset 22, inference counts a window that starts in the padding, which ONNX Runtime leaves out.
MISCOUNTED = f"""{IMAGES} {{
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
    y = {PADDED}(pooled, w)
}}"""


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def network(graph, window=(3, 3), opset=21):
    """Give a graph those of the usual weights that it names."""
    model, random = parse(graph), np.random.default_rng(0)
    model.opset_import[0].version = opset
    weights = {name: random.uniform(0.5, 2, 5) for name in ("bias", "scale", "shift", "mean", "variance")}
    weights["w"] = random.standard_normal((5, CHANNELS, *window))
    for name in weights.keys() & {name for node in model.graph.node for name in node.input}:
        model.graph.initializer.append(numpy_helper.from_array(weights[name].astype("f4"), name))
    return model


def images(rows, height, width):
    return np.random.default_rng(rows).standard_normal((rows, CHANNELS, height, width), "f4")


def products_of(model, x):
    return Convolutions(model.SerializeToString()).products({"x": x.shape})


def assert_agrees(model, x, y):
    np.testing.assert_allclose(y, run_locally(model.SerializeToString(), x=x)["y"], atol=2e-4, strict=True)


def assert_rewritten(model, x):
    """Return the ops that the model is left with."""
    rewritten = onnx.ModelProto.FromString(model.SerializeToString())
    write_as_products(rewritten, products_of(model, x[:1]))
    assert_agrees(model, x, run_locally(rewritten.SerializeToString(), x=x)["y"])
    ops = {node.op_type for node in rewritten.graph.node}
    assert "Conv" not in ops
    return ops


@settings(max_examples=60)
@given(pairs(1, 12), pairs(1, 4), pairs(1, 3), pairs(1, 2), st.sampled_from([7, 10, 11, 21]), st.data())
def test_a_product_gives_what_its_convolution_does(size, window, strides, dilations, opset, data):
    rule = data.draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    pads = data.draw(st.lists(st.integers(0, 3), min_size=4, max_size=4)) if rule == "NOTSET" else None
    if rule.startswith("SAME"):
        dilations = 1, 1  # ONNX Runtime's CPU provider takes no others here.
        assume(max(strides) <= min(window) + 1)  # The others keep their convolution.
    else:
        assume(all(np.add(size, np.reshape(pads or [0] * 4, (2, 2)).sum(0)) > np.subtract(window, 1) * dilations))
    model = network(f"{IMAGES} {{ y = Conv(x, {data.draw(st.sampled_from(['w', 'w, bias']))}) }}", window, opset)
    attributes = {"strides": strides, "dilations": dilations, "auto_pad": rule, "pads": pads}
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attributes.items() if each[1])
    assert_rewritten(model, images(3, *size))


@pytest.mark.parametrize("weights", ["w", "w, bias"])
def test_a_batch_normalization_is_folded_in_unless_another_node_reads_its_input(weights):
    alone = network(f"{IMAGES} {{ c = {PADDED}(x, {weights})  y = {NORMALIZED} }}")
    shared = network(f"{IMAGES} {{ c = {PADDED}(x, {weights})  normal = {NORMALIZED}  y = Add(normal, c) }}")
    assert "BatchNormalization" not in assert_rewritten(alone, images(2, 5, 4))
    assert "BatchNormalization" in assert_rewritten(shared, images(2, 5, 4))


def test_large_images_large_batches_and_weights_that_a_job_can_give_keep_their_convolution():
    model = network(f"{IMAGES} {{ y = {PADDED}(x, w) }}")
    assert len(products_of(model, images(1, 20, 20))) == 1
    assert not products_of(model, images(1, 20, 21))
    assert not products_of(model, images(100, 20, 20))
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [5, CHANNELS, 3, 3]))
    assert not products_of(model, images(1, 20, 20))


def test_so_do_strides_that_leave_pixels_out_and_sizes_that_a_job_can_give():
    sparse = network(f'{IMAGES} {{ y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, w) }}', window=(1, 1))
    assert not products_of(sparse, images(1, 8, 8))
    body = f"<int64[4] shape = {{0, {CHANNELS}, 4, 6}}> {{ shaped = Reshape(x, shape)  y = {PADDED}(shaped, w) }}"
    assert products_of(network(f"{IMAGES} {body}"), images(1, 3, 8))
    assert not products_of(network(f"{IMAGES.replace(' x)', ' x, int64[4] shape)')} {body}"), images(1, 3, 8))


def test_weights_that_are_listed_among_the_values_as_pytorch_lists_them_hide_no_shape():
    model = network(f"{IMAGES} {{ y = {PADDED}(x, w) }}")
    model.graph.value_info.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [5, CHANNELS, 3, 3]))
    assert_rewritten(model, images(2, 5, 4))


class Worker:
    """Runs one model on the CPU, in the forms in which a large GPU would."""

    def __init__(self, model):
        self.file = memoryview(model.SerializeToString())
        self.models = LoadedModels(None, None, 0, wants_products=True)
        self.models.load(0, self.file, is_batched=False, tf32=False)

    def forms(self):
        return [len(variant.products) for variant in self.models._models[0].sessions]

    def run(self, x):
        job = RunContext(Run(b"", models=[0]), [self.file], Layout([], [], [], 0), None)
        step = ModelStep(index=0, model=0, names=("x",), inputs=(0,), outputs=(1,), spans_cut=False)
        [y] = self.models._infer(job, step, [(TensorType("float32", x.shape), x.ctypes.data)])
        return y.on_host(x)


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("gpujobs_workers.ipc.transcript._own_notes", lambda: [0, 0, 0])
    return Worker


def test_a_model_of_fixed_sizes_is_loaded_with_products_and_without_them_for_a_large_batch(start):
    worker = start(model := network(f"{IMAGES} {{ y = {PADDED}(x, w) }}".replace("height, width", "20, 20")))
    assert worker.forms() == [1]
    for rows, forms in [(3, [1]), (100, [1, 0]), (1, [1, 0])]:
        assert_agrees(model, x := images(rows, 20, 20), worker.run(x))
        assert worker.forms() == forms


def test_a_model_of_open_sizes_gets_products_for_the_first_that_suit_them(start):
    worker = start(model := network(f"{IMAGES} {{ y = {PADDED}(x, w) }}"))
    for size, forms in [((30, 30), [0]), ((4, 6), [0, 1]), ((6, 4), [0, 1]), ((4, 6), [0, 1])]:
        assert_agrees(model, x := images(2, *size), worker.run(x))
        assert worker.forms() == forms


def test_products_for_a_size_that_was_inferred_wrongly_are_given_up(start):
    worker = start(model := network(MISCOUNTED))
    x = images(2, 5, 5)
    assert [product.input_size for product in products_of(model, x)] == [(4, 4)]
    assert_agrees(model, x, y := worker.run(x))
    assert (y.shape[2:], worker.forms()) == ((3, 3), [0])


def test_so_are_products_that_there_is_no_memory_for(start, monkeypatch):
    worker = start(model := network(f"{IMAGES} {{ y = {PADDED}(x, w) }}"))
    monkeypatch.setattr(variants, "write_as_products", Mock(side_effect=OutOfMemory("the card is full")))
    assert_agrees(model, x := images(2, 5, 5), worker.run(x))
    assert worker.forms() == [0]


def test_a_broken_model_is_refused_in_its_own_terms(start):
    with pytest.raises(BuildFailed, match="missing") as refusal:
        start(network(f"{IMAGES} {{ y = {PADDED}(x, w, missing) }}".replace("height, width", "4, 4")))
    assert "y/" not in str(refusal.value)


def test_a_network_gives_its_answers_at_every_size_and_batch(gpu, runner):
    model = network(f"{IMAGES} {{ c = {PADDED}(x, w, bias)  normal = {NORMALIZED}  y = Relu(normal) }}")
    stored = store(gpu, model, device=runner)
    for shape in [(1, 7, 7)] * 10 + [(2, 7, 7)] * 10 + [(1, 7, 7), (1, 9, 7), (600, 7, 7), (2, 7, 7)]:
        assert_agrees(model, x := images(*shape), gpu.run("onnx", x, model=stored, device=runner))
