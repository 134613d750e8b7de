"""Which of a form's files becomes which input."""

import itertools

import numpy as np
import pytest

from tests.support.harness import NPY, npy, refused, succeeded
from tests.support.models import AFFINE, store

X = np.array([[1.0, 5.0], [9.0, 2.0]])
Y = np.array([[4.0, 3.0], [6.0, 7.0]])


def post(gpu, parts, **fields):
    files = [(name, npy(np.asarray(array))) for name, array in parts]
    return gpu.http.post("/jobs", data={"device": "numpy", **fields}, files=files)


def values(response):
    return succeeded(response)["outputs"][0]["data"]


@pytest.mark.parametrize(
    ("fields", "parts", "expected"),
    [
        ({"op": "subtract"}, {"x1": X, "x2": Y}, X - Y),
        ({"op": "matmul"}, {"a": X, "b": Y}, X @ Y),
        ({"op": "where"}, {"condition": X > Y, "x": X, "y": Y}, np.maximum(X, Y)),
        ({"op": "clip"}, {"a": X, "max": Y}, np.minimum(X, Y)),
        ({"op": "clip"}, {"a": X, "a_min": 3.0, "a_max": Y}, X.clip(3, Y)),
        ({"op": "clip"}, {"image": X, "max": Y}, np.minimum(X, Y)),
        ({"op": "clip", "min": "3"}, {"a": X, "max": Y}, X.clip(3, Y)),
        ({"op": "clip", "max": "hi"}, {"image": X, "hi": Y}, np.minimum(X, Y)),
        ({"op": "take"}, {"table": X[0], "indices": [1, 0]}, X[0, ::-1]),
        ({"job": '{"steps": [{"op": "subtract"}]}'}, {"x1": X, "x2": Y}, X - Y),
    ],
)
def test_parts_with_the_names_of_inputs_bind_in_any_order(gpu, fields, parts, expected):
    for ordered in itertools.permutations(parts.items()):
        assert values(post(gpu, ordered, **fields)) == expected.tolist()


@pytest.mark.parametrize("names", [("w", "x"), ("b", "c"), ("x1", "w"), ("w", "x2"), ("x1", "x1")])
def test_other_parts_bind_in_order(gpu, names):
    assert values(post(gpu, zip(names, (X, Y), strict=True), op="matmul")) == (X @ Y).tolist()


@pytest.mark.parametrize(
    ("fields", "names", "phrase"),
    [
        ({"op": "clip"}, ["a", "hi"], "which input 'hi' is"),
        ({"op": "subtract"}, ["x2", "x3"], "which input 'x3' is"),
        ({"op": "layer_norm"}, ["x", "beta"], "which input 'beta' is"),
        ({"op": "clip"}, ["a", "max", "a_max"], "max is given twice"),
        ({"op": "clip", "max": "3"}, ["a", "max"], "max is given twice"),
        ({"op": "clip"}, ["min", "max"], "a is missing"),
    ],
)
def test_parts_that_could_be_misread_are_refused(gpu, fields, names, phrase):
    problem = refused(post(gpu, [(name, X[0]) for name in names], **fields), "invalid_job", phrase)
    assert problem["field"] == "inputs"


def test_a_file_that_a_field_names_is_not_another_input_too(gpu):
    response = gpu.http.post("/jobs?op=clip&max=in1", content=npy(X, Y), headers={"Content-Type": NPY["Content-Type"]})
    assert values(response) == np.minimum(X, Y).tolist()


def test_a_models_parts_bind_by_name_and_a_mixture_is_refused(gpu):
    fields = {"op": "onnx", "model": store(gpu, AFFINE)}
    x, shift = X.astype("f4"), Y.astype("f4")
    assert values(post(gpu, [("shift", shift), ("x", x)], **fields)) == (2 * X + Y).tolist()
    refused(post(gpu, [("shift", shift), ("other", x)], **fields), "invalid_job", "no input 'other'")
