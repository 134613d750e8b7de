"""Request bodies and answers, in every format."""

import gzip
import io
import json
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import NPY, assert_same, npy, read_multipart, read_npy, refused, sample, succeeded

ADD = '{"op": "add",\n "inputs": [[1, 2], [3, 4]],\n "label": "é"}'


def curl(gpu, directory, *arguments):
    command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", "--max-time", "60", *arguments, f"{gpu.url}/jobs"]
    return subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout


@pytest.mark.parametrize("size", [3, 700], ids=["small", "large"])
def test_curl_multiplies_npy_files(gpu, device, tmp_path, size):
    a, b = sample((size, size + 1), "float32", 1), sample((size + 1, size), "float32", 2)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    form = ["-F", "op=matmul", "-F", "a=@a.npy", "-F", "b=@b.npy", "-F", f"device={device}"]
    curl(gpu, tmp_path, *form, "-H", "Accept: application/x-npy", "-o", "c.npy")
    assert_same(np.load(tmp_path / "c.npy"), a @ b)


@pytest.mark.parametrize("flags", [[], ["--http2"], ["--http1.0"], ["-H", "Transfer-Encoding: chunked"]])
def test_curl_sends_json_under_its_default_type(gpu, tmp_path, flags):
    assert json.loads(curl(gpu, tmp_path, *flags, "-d", ADD))["outputs"][0]["data"] == [4, 6]


@pytest.mark.parametrize(
    "body",
    [ADD.encode("utf-8-sig"), ADD.replace("\n", "\r\n").encode(), ADD.encode("utf-16"), ADD.encode() + b" " * 100_000],
    ids=["byte-order mark", "CRLF", "UTF-16", "large"],
)
def test_json_as_editors_save_it(gpu, body):
    direct = gpu.http.post("/jobs", content=body, headers={"Content-Type": "Application/JSON; charset=utf-8"})
    for record in map(succeeded, (direct, gpu.http.post("/jobs", files={"job": ("job.json", body)}))):
        assert (record["outputs"][0]["data"], record["label"]) == ([4, 6], "é")


@pytest.mark.parametrize(
    ("body", "phrase"),
    [(b"", "empty"), (b"{'op': 1}", "line 1 column 2"), (b'{"op": "\xe9"}', "UTF-8"), (b"[" * 200_000, "too deeply")],
    ids=["empty", "quotes", "latin-1", "deep"],
)
def test_what_is_not_json(gpu, body, phrase):
    refused(gpu.http.post("/jobs", content=body), "malformed_request", phrase, status=400)


@pytest.mark.parametrize("content_type", ["application/x-npy", "application/octet-stream", ""])
@pytest.mark.parametrize("size", [3, 100_001])
def test_npy_files_back_to_back(gpu, device, content_type, size):
    a, b = sample(size, "uint8"), sample(size, "float64")  # The second file's data starts at an odd address.
    headers = NPY | {"Content-Type": content_type}
    response = gpu.http.post(f"/jobs?op=add&device={device}", content=npy(a, b), headers=headers)
    assert_same(*read_npy(response), a + b)
    assert response.headers["gpujobs-device"] == device


def test_a_remembered_plan_is_used_only_for_the_same_headers(gpu):
    a = np.arange(6, dtype="f4").reshape(2, 3)
    for each in (a, a + 1, a.astype(">f4"), a.astype("i4"), np.asfortranarray(a), a.reshape(3, 2)):
        assert_same(*read_npy(gpu.http.post("/jobs?op=add", content=npy(each, each), headers=NPY)), each + each)
    refused(gpu.http.post("/jobs?op=add", content=npy(a, a)[:-1], headers=NPY), "invalid_tensor", "cut short")


def _versioned(array, version):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda a: npy(a.astype(">f4")),
        lambda a: npy(np.asfortranarray(a)),
        lambda a: _versioned(a, (2, 0)),
        lambda a: _versioned(np.asfortranarray(a.astype(">f4")), (3, 0)),
    ],
    ids=["big-endian", "Fortran", "2.0", "3.0"],
)
def test_every_kind_of_npy(gpu, device, save):
    a = np.arange(24, dtype="f4").reshape(2, 3, 4)
    assert_same(*read_npy(gpu.http.post(f"/jobs?op=add&device={device}", content=save(a) + npy(a), headers=NPY)), a + a)


def test_a_big_endian_complex_npy(gpu):
    a = sample(5, "complex64")
    assert_same(gpu.run("add", a.astype(">c8"), a), a + a)


_ENORMOUS = {"descr": "<f4", "fortran_order": False, "shape": (999999999,) * 600}


class _Bomb:
    def __reduce__(self):
        return exit, (1,)


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (npy(np.zeros(1, "f4")).replace(b"(1,), }         ", b"(1000000000,), }"), "takes 4000000000 bytes"),
        (npy(np.zeros(1, "f4")).replace(b"(1,), } ", b"(-1,), }"), "negative"),
        (b"\x93NUMPY\1\0\0\x20" + repr(_ENORMOUS).encode().ljust(0x2000), "an enormous number"),
        (npy(np.array([_Bomb()])), "'object'"),
        (npy(np.array(["text"])), "'<U4'"),
        (npy(np.zeros(1, [("x", "f4")])), "not a numeric dtype"),
        (npy(np.zeros(1, "bfloat16")), "cannot hold bfloat16"),
        (npy(np.zeros(1))[:40], "header claims"),
        (npy(np.zeros(1)).replace(b"descr", b"(((((("), "damaged"),
        (b"PK\3\4 and so on", ".npz"),
    ],
    ids=["4 GB", "negative", "enormous", "object", "text", "record", "bfloat16", "cut", "damaged", "npz"],
)
def test_what_is_not_a_usable_npy(gpu, body, phrase):
    response = gpu.http.post("/jobs?op=add", content=npy(np.zeros(1)) + body, headers=NPY)
    assert refused(response, "invalid_tensor", phrase)["field"] == "inputs[1]"
    response = gpu.http.post("/jobs?op=add", files={"a": npy(np.zeros(1)), "b": body})
    assert refused(response, "invalid_tensor", phrase)["field"] == "inputs[1]"


@pytest.mark.parametrize("shape", ["2,3", "[2,3]", "(2, 3)", "2&shape=3", "2,+3"])
def test_lists_in_a_query(gpu, shape):
    [output] = succeeded(gpu.http.post(f"/jobs?op=ones&shape={shape}&dtype=int8&outputs=7&label=007"))["outputs"]
    assert output == {"name": "7", "dtype": "int8", "shape": [2, 3], "data": [[1] * 3] * 2}


def test_the_query_adds_to_a_json_job_but_does_not_override_it(gpu):
    assert succeeded(gpu.http.post("/jobs?device=onnx", content=ADD))["device"] == "onnx:0"
    refused(gpu.http.post("/jobs?op=matmul", content=ADD), "invalid_job", "op: given both")


def test_parts_are_named_raw_or_npy(gpu):
    a, b = sample((2, 2), "float32"), sample(4, "int16")
    job = {"op": "add", "inputs": ["données", {"part": "raw", "dtype": "int16", "shape": [2, 2]}]}
    response = gpu.http.post("/jobs", data={"job": json.dumps(job)}, files={"raw": b.tobytes(), "données": npy(a)})
    assert succeeded(response)["outputs"][0]["data"] == (a + b.reshape(2, 2)).tolist()


def test_parts_that_share_a_name_can_be_inputs_but_not_be_named(gpu):
    files = [("file", npy(np.array([[1, 2]]))), ("file", npy(np.array([[3], [4]])))]
    assert succeeded(gpu.http.post("/jobs?op=matmul", files=files))["outputs"][0]["data"] == [[11]]
    refused(gpu.http.post("/jobs?op=add&inputs=file,1", files=files), "invalid_tensor", "several parts")


@pytest.mark.parametrize("parameters", ["name*=utf-8''a; name*0=b", "name=a; filename*=idna''%ff"])
def test_a_muddled_part_header(gpu, parameters):
    body = f"--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\nx\r\n--b--"
    response = gpu.http.post("/jobs", content=body, headers={"Content-Type": "multipart/form-data; boundary=b"})
    refused(response, "malformed_request", "Content-Disposition", status=400)


def test_boxes_left_empty_and_text_sent_as_files(gpu):
    files = {"op": b"negative", "a": npy(np.array([1]))}
    response = gpu.http.post("/jobs?timeout_s=", data={"job": "", "b": "", "device": ""}, files=files)
    assert succeeded(response)["outputs"][0]["data"] == [-1]


def test_a_form_with_a_preamble_and_data_like_its_boundary(gpu):
    data = b"\r\n--edges"
    body = (
        b'ignored\r\n--edge \r\ncontent-disposition: form-data; name=x; filename="x"\r\n\r\n' + data + b"\r\n--edge\r\n"
        b'Content-Disposition: form-data; name="job"\r\n\r\n'
        b'{"op": "add", "inputs": [{"part": "x", "dtype": "uint8"}, 0]}\r\n--edge--'
    )
    headers = {"Content-Type": 'multipart/form-data; boundary="edge"'}
    assert succeeded(gpu.http.post("/jobs", content=body, headers=headers))["outputs"][0]["data"] == list(data)
    refused(gpu.http.post("/jobs", content=body[:-9], headers=headers), "malformed_request", "cut short", status=400)


@pytest.mark.parametrize(
    ("headers", "phrase"),
    [({"Content-Type": "text/csv"}, "'text/csv'"), ({"Content-Encoding": "br"}, "'br'"), (NPY, "application/json")],
)
def test_a_body_of_another_type(gpu, headers, phrase):
    problem = refused(
        gpu.http.post("/jobs", content=ADD, headers=headers), "unsupported_media_type", phrase, status=415
    )
    assert "job" not in problem or gpu.record(f"/jobs/{problem['job']}")["error"] == problem


def test_bodies_as_fetch_and_requests_send_them(gpu):
    plain = {"Content-Type": "text/plain;charset=UTF-8"}
    for response in (
        gpu.http.post("/jobs", content=ADD, headers=plain),
        gpu.http.post("/jobs", data={"op": "add", "inputs": "[[1, 2], [3, 4]]"}),
        gpu.http.post("/jobs", content=gzip.compress(ADD.encode()), headers={"Content-Encoding": "gzip"}),
    ):
        assert succeeded(response)["outputs"][0]["data"] == [4, 6]
    refused(
        gpu.http.post("/jobs", content=ADD, headers=plain | {"Origin": "http://elsewhere.test"}),
        "forbidden",
        status=403,
    )


def test_a_compressed_array(gpu):
    x = np.arange(100_000)
    gpu.http.put("/arrays/compressed", content=gzip.compress(npy(x)), headers={"Content-Encoding": "gzip"})
    assert_same(gpu.fetch("compressed"), x)


@pytest.mark.parametrize(
    ("accept", "media"),
    [
        ("*/*", "application/json"),
        ("text/html", "application/json"),
        ("application/x-npy, */*", "application/x-npy"),
        ("application/x-npy;q=0.2, multipart/mixed;q=0.9", "multipart/mixed"),
        ("application/x-npy;q=0", "application/json"),
    ],
)
def test_accept(gpu, accept, media):
    assert gpu.http.post("/jobs", content=ADD, headers={"Accept": accept}).headers["content-type"].startswith(media)


@pytest.mark.parametrize("size", [3, 50_000])
def test_several_outputs_in_both_binary_answers(gpu, size):
    shapes = {'é"\r\nx': (size,), "empty": (0, 3), "scalar": ()}
    steps = [{"op": "ones", "shape": shape, "dtype": "int16", "outputs": [name]} for name, shape in shapes.items()]
    job = {"steps": steps, "outputs": list(shapes)}
    response = gpu.http.post("/jobs", json=job, headers={"Accept": "multipart/mixed"})
    record, raw = read_multipart(response)
    assert [output["name"] for output in record["outputs"]] == list(shapes)
    assert b'name="%C3%A9%22%0D%0Ax"' in response.content
    files = read_npy(gpu.http.post("/jobs", json=job, headers={"Accept": "application/x-npy"}))
    for array, shape in zip(raw + files, [*shapes.values()] * 2, strict=True):
        assert_same(array, np.ones(shape, "int16"))


def test_npy_cannot_carry_bfloat16(gpu):
    response = gpu.http.post("/jobs?op=ones&shape=2&dtype=bfloat16", headers=NPY)
    refused(response, "not_acceptable", "multipart/mixed", status=406)


_FORM = (
    b"--b\r\nContent-Disposition: form-data; name=op\r\n\r\nadd\r\n"
    + b"--b\r\nContent-Disposition: form-data; name*=utf-8''x; filename=x\r\n\r\n%b\r\n" % npy(np.ones(1)) * 2
    + b"--b--\r\n"
)


@settings(max_examples=600)
@given(data=st.data(), is_form=st.booleans())
def test_no_damaged_body_gets_a_500(gpu, data, is_form):
    body = bytearray(_FORM if is_form else npy(np.ones((1, 2)), np.ones(2, "i1")))
    start = data.draw(st.integers(0, len(body)))
    body[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    query, content_type = ("", "multipart/form-data; boundary=b") if is_form else ("&op=add", "application/x-npy")
    response = gpu.http.post(f"/jobs?device=numpy{query}", content=bytes(body), headers={"Content-Type": content_type})
    assert response.status_code in (200, 400, 413, 415, 422), response.text
