"""Models of several files: external data going up, what it may name, and coming down again."""

import io
import os
import shutil
import tarfile

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

import gpujobs
from gpujobs.cli import main
from tests.support.harness import Server, assert_same, read_response, refused, stopped, succeeded
from tests.support.models import SQUARE, TORCH_EXPORT, local_session, parse, step, store, upload

MODEL, DATA = TORCH_EXPORT.read_bytes(), TORCH_EXPORT.with_suffix(".onnx.data").read_bytes()
TOKENS = np.arange(21).reshape(3, 7)
PLACES = ["initializer", "attribute", "branch", "branch's initializer", "function", "sparse"]
VALUES = np.arange(500, dtype="f4")


@pytest.fixture(scope="module")
def client(gpu):
    with gpujobs.Client(gpu.url, device="cpu") as client:
        yield client


def local_scores():
    """The last bits depend on the number of threads, and the service has one for each core that it may use."""
    threads = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    session = local_session(TORCH_EXPORT, threads)
    [output], [scores] = session.get_outputs(), session.run(None, {"tokens": TOKENS})
    return output.name, scores


def put_form(gpu, model_id, model, *files):
    return gpu.http.put(f"/models/{model_id}", files=[("model", ("m.onnx", model)), *(("data", f) for f in files)])


def with_external_tensor(place, location, offset=0, length=VALUES.nbytes):
    """The bytes of a model that gives `VALUES`, which it keeps in another file."""
    kept = numpy_helper.from_array(VALUES, "kept")
    kept.ClearField("raw_data")
    kept.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        if value is not None:
            kept.external_data.add(key=key, value=str(value))
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [500])
    constant = helper.make_node("Constant", [], ["y"], value=kept)
    model = parse("(bool c) => (float[500] y) { y = Identity(kept) }")
    node = model.graph.node[0]
    match place:
        case "initializer":
            model.graph.initializer.append(kept)
        case "attribute":
            node.CopyFrom(constant)
        case "branch" | "branch's initializer":
            nodes, initializers = ([constant], []) if place == "branch" else ([node], [kept])
            branch = helper.make_graph(nodes, "branch", [], [y], initializers)
            branch.node[0].output[0] = branch.output[0].name = "inner"
            node.CopyFrom(helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch))
        case "function":
            model.functions.append(helper.make_function("own", "F", [], ["y"], [constant], model.opset_import))
            model.opset_import.append(helper.make_opsetid("own", 1))
            node.CopyFrom(helper.make_node("F", [], ["y"], domain="own"))
        case "sparse":
            indices = numpy_helper.from_array(np.arange(500))
            model.graph.sparse_initializer.append(helper.make_sparse_tensor(kept, indices, [500]))
    return model.SerializeToString()


def test_pytorchs_default_export_gives_what_pytorch_and_local_onnx_runtime_do(client, runner):
    record = client.put_model("tagger", TORCH_EXPORT, max_batch=8, device=runner)
    assert record["files"] == [
        {"name": "model.onnx", "nbytes": len(MODEL)},
        {"name": "tagger.onnx.data", "nbytes": len(DATA)},
    ]
    name, local = local_scores()
    scores = client.infer("tagger", TOKENS, device=runner)[name]
    np.testing.assert_allclose(scores, local, atol=1e-5 if runner.startswith("cuda") else 0, rtol=0)
    np.testing.assert_allclose(scores, np.load(TORCH_EXPORT.with_name("scores.npy")), atol=1e-5)


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_found_wherever_its_tensor_is(client, tmp_path, place):
    location = f'./wéights/"{"w" * 130}".bin'
    (tmp_path / "m.onnx").write_bytes(with_external_tensor(place, location, offset=3))
    (tmp_path / "wéights").mkdir()
    (tmp_path / location).write_bytes(b"..." + VALUES.tobytes() + b"...")
    client.put_model("placed", tmp_path / "m.onnx")
    assert_same(client.infer("placed", [True])["y"], VALUES)


@pytest.mark.parametrize("place", PLACES)
def test_a_model_cannot_name_a_file_of_the_servers(gpu, place):
    for location in ("../../gpujobs.sqlite", gpu.data_dir / "gpujobs.sqlite", "a/../../gpujobs.sqlite"):
        refused(upload(gpu, with_external_tensor(place, location)), "invalid_job", "inside its folder")
    for location in ("gpujobs.sqlite", "archive", "model.onnx", "*/_ORT_MEM_ADDR_/*"):
        response = put_form(gpu, "prying", with_external_tensor(place, location), ("other", bytes(4096)))
        refused(response, "build_failed", "did not come with it", "['other']")


def test_the_client_sends_only_files_in_the_models_folder(client, tmp_path):
    folder, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    folder.mkdir()
    blobs.mkdir()
    (blobs / "2").write_bytes(VALUES.tobytes())
    (folder / "w").symlink_to(blobs / "2")
    for location, phrase in [("../blobs/2", "inside its folder"), ("w", "a link out"), ("gone", "is not beside")]:
        (folder / "m.onnx").write_bytes(with_external_tensor("initializer", location))
        with pytest.raises(gpujobs.InvalidJob, match=phrase):
            client.put_model("local", folder / "m.onnx")

    # A hub's cache links both files to one folder. And a note that is called "location" names no file.
    model = onnx.ModelProto.FromString(with_external_tensor("initializer", "w", offset=None, length=None))
    model.metadata_props.add(key="location", value="Lisbon")
    (blobs / "1").write_bytes(model.SerializeToString())
    (folder / "linked.onnx").symlink_to(blobs / "1")
    client.put_model("local", folder / "linked.onnx")
    assert_same(client.infer("local", [True])["y"], VALUES)


def test_a_damaged_incomplete_or_oversized_upload_leaves_the_old_model_serving(gpu):
    def form(*parts):
        return gpu.http.put("/models/serving", files=parts)

    def put(model, *files):
        return put_form(gpu, "serving", model, *files)

    def damaged(**entries):
        return put(with_external_tensor("initializer", "w", **entries), ("w", VALUES.tobytes()))

    before = gpu.http.get(f"/models/{store(gpu, SQUARE, 'serving')}").json()
    data = "tagger.onnx.data", DATA
    refused(upload(gpu, MODEL, "serving"), "build_failed", "'tagger.onnx.data', which did not come", "-F data=@")
    refused(put(MODEL, ("weights.bin", DATA)), "build_failed", "the files beside it are ['weights.bin']")
    refused(put(MODEL, (data[0], DATA[:-1])), "build_failed", "'tagger.onnx.data' is cut short", "7,551 bytes")
    refused(put(MODEL[:-100], data), "build_failed", "not a whole .onnx file")
    refused(put(DATA, (data[0], MODEL)), "build_failed", "not a whole .onnx file")
    refused(put(b"", data), "build_failed", "empty")
    refused(damaged(offset=1), "build_failed", "cut short")
    for entries in ({"offset": -1}, {"offset": "9" * 5000}, {"length": 8}):
        refused(damaged(**entries), "build_failed", "do not agree")
    refused(put(MODEL, data, data), "invalid_job", "two of the model's files")
    refused(put(MODEL, ("../w", DATA)), "invalid_job", "inside its folder")
    refused(form(("file", ("m.onnx", MODEL))), "invalid_job", "a part named model")
    refused(form(("model", ("m.onnx", MODEL)), ("model", data)), "invalid_job", "two parts named model")
    refused(form(("model", ("m.onnx", MODEL)), ("max_batch", (None, "4"))), "invalid_job", "go in the query")
    refused(put(MODEL, *((f"w{n}", b"") for n in range(1024))), "too_large", "max_parts", status=413)

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as writing:
        writing.addfile(tarfile.TarInfo("model.onnx"))
    refused(upload(gpu, archive.getvalue(), "serving"), "build_failed", "a tar archive")

    whole = gpu.http.build_request("PUT", "/", files={"model": MODEL, "data": data})
    content_type = whole.headers["Content-Type"]
    cut = gpu.http.put("/models/serving", content=whole.read()[:-200], headers={"Content-Type": content_type})
    refused(cut, "malformed_request", "cut short", status=400)
    gpu.connect("PUT /models/serving", MODEL[:100], Content_Length=len(MODEL)).close()
    oversized = gpu.connect("PUT /models/serving", Content_Length=2**33, Content_Type=content_type)
    with oversized, oversized.makefile("rb") as stream:
        refused(read_response(stream), "too_large", "max_body_bytes", status=413)

    assert gpu.http.get("/models/serving").json() == before
    assert gpu.data(step("serving", [3])) == [9]


def test_a_forms_boundary_is_found_wherever_it_falls(gpu):
    """The form is searched a mebibyte at a time."""
    for size in range((1 << 20) - 40, (1 << 20) + 1, 13):
        record = succeeded(
            put_form(gpu, store(gpu, SQUARE, "wide"), MODEL, ("w", bytes(size)), ("tagger.onnx.data", DATA))
        )
        assert [file["nbytes"] for file in record["files"]] == [len(MODEL), size, len(DATA)]


def test_a_model_is_downloaded_as_it_was_uploaded(gpu, client, tmp_path):
    notes = "notes/é ?.txt"
    client.put_model("returning", TORCH_EXPORT, files={notes: b""})
    file = client.download_model("returning", tmp_path / "copy")
    written = {str(path.relative_to(file.parent)): path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert written == {"model.onnx": MODEL, "tagger.onnx.data": DATA, notes: b""}
    with pytest.raises(FileExistsError):
        client.download_model("returning", tmp_path / "copy")
    refused(gpu.http.get("/models/returning/files/tagger.data"), "not_found", "'tagger.onnx.data'", status=404)

    shutil.rmtree(file.parent)
    assert client.download_model(store(gpu, SQUARE), tmp_path).read_bytes() == parse(SQUARE).SerializeToString()
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_an_input_that_has_an_initializer_can_be_given(gpu, client):
    graph = "(float[2] scale, float[n, 2] x) => (float[n, 2] y) <float[2] scale = {2, 3}> { y = Mul(x, scale) }"
    record = client.get_model(store(gpu, graph, "scaled", max_batch=8))
    assert [(port["name"], port["optional"]) for port in record["inputs"]] == [("x", False), ("scale", True)]
    x = [[1, 1], [2, 2]]
    assert gpu.data(step("scaled", x)) == [[2, 3], [4, 6]]
    given = succeeded(gpu.post(step("scaled", x, [10, 20])))
    assert (given["outputs"][0]["data"], given["reports"]) == ([[10, 20], [20, 40]], [])
    assert client.infer("scaled", {"x": x, "scale": None})["y"].tolist() == [[2, 3], [4, 6]]
    refused(gpu.post(step("scaled", x, [1, 2, 3])), "invalid_tensor", "'scale' is float32 of shape [2]")


def test_external_data_survives_a_backup_with_a_job_that_waits_for_it(tmp_path):
    (tmp_path / "restored").mkdir()
    with Server(tmp_path, "--devices", "numpy") as gpu:
        for model_id in ("kept", "deleted"):
            assert put_form(gpu, model_id, MODEL, ("tagger.onnx.data", DATA)).status_code == 201
        with stopped(gpu.worker("numpy", "user")):
            url = gpu.submit(step("deleted", TOKENS.tolist()))
            assert gpu.http.delete("/models/deleted").status_code == 204
            assert main(["backup", "--data-dir", str(gpu.data_dir), str(tmp_path / "restored" / "data")]) == 0
    _, scores = local_scores()
    with Server(tmp_path / "restored", "--devices", "numpy") as gpu:
        assert gpu.record(url)["outputs"][0]["data"] == scores.tolist()
        assert gpu.data(step("kept", TOKENS.tolist())) == scores.tolist()
        assert gpu.http.get("/models/kept/files/tagger.onnx.data").content == DATA


def test_the_command_line_stores_changes_and_downloads_an_export(gpu, tmp_path, capsys):
    def models(*words):
        return main(["models", *map(str, words), "--url", gpu.url])

    assert models("put", "typed", TORCH_EXPORT, "--max-batch", 4, "--tf32") == 0
    assert models("set", "typed", "--max-batch", "null", "--reshapes", '[["tokens", [-1, -1, 1], [-1, -1]]]') == 0
    record = gpu.http.get("/models/typed").json()
    assert (record["max_batch"], record["tf32"], record["reshapes"][0][1]) == (None, True, [-1, -1, 1])
    assert models("get", "typed", tmp_path / "copy") == 0
    assert (tmp_path / "copy" / "tagger.onnx.data").read_bytes() == DATA
    assert models("get", "typed", tmp_path / "copy") == 2
    (tmp_path / "copy" / "tagger.onnx.data").unlink()
    assert models("put", "typed", tmp_path / "copy" / "model.onnx") == 3
    assert "'tagger.onnx.data', which is not beside" in capsys.readouterr().err
