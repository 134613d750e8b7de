"""Embed some sentences with all-MiniLM-L6-v2 and keep them. Then embed a query and search them, in one job.

    python examples/embed.py "What should I cook tonight?"

It needs the extra `examples`, and downloads the model (90 MB, Apache 2.0) from Hugging Face.
"""

import sys
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import gpujobs

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Simmer the lentils with cumin until they are soft.",
    "The night train to the coast leaves from platform four.",
    "A warp is thirty-two threads that run in step.",
    "Tomatoes want full sun and deep watering.",
    "Interest rates were left where they are.",
    "Roast the potatoes and serve them with a green salad.",
    "The goalkeeper saved a penalty in the last minute.",
    "Shared memory is much faster than a GPU's main memory.",
]

# The model gives a vector for each token. A sentence's is their sum, without the padding, scaled to length 1.
EMBED = [
    {"op": "onnx", "model": "minilm", "inputs": ["ids", "mask", "types"], "outputs": ["tokens"]},
    {"op": "astype", "inputs": ["mask"], "dtype": "float32", "outputs": ["weights"]},
    {"op": "einsum", "subscripts": "st,std->sd", "inputs": ["weights", "tokens"], "outputs": ["sums"]},
    {"op": "multiply", "inputs": ["sums", "sums"], "outputs": ["squares"]},
    {"op": "sum", "inputs": ["squares"], "axis": 1, "keepdims": True, "outputs": ["squares"]},
    {"op": "sqrt", "inputs": ["squares"], "outputs": ["lengths"]},
    {"op": "divide", "inputs": ["sums", "lengths"], "outputs": ["embeddings"]},
]
SEARCH = [
    {"op": "einsum", "subscripts": "sd,qd->s", "inputs": [{"array": "sentences"}, "embeddings"], "outputs": ["scores"]},
    {"op": "top_k", "inputs": ["scores"], "k": 3},
]


def tokenize(sentences: list[str]) -> dict[str, Any]:
    tokenizer = Tokenizer.from_pretrained(REPOSITORY).compile()
    encodings = tokenizer.encode_batch(sentences, padding=Padding())
    return {
        "ids": [each.ids for each in encodings],
        "mask": [each.attention_mask for each in encodings],
        "types": [each.type_ids for each in encodings],
    }


def main(query: str) -> None:
    with gpujobs.Client() as gpu:
        gpu.put_model("minilm", hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        gpu.job(EMBED, tensors=tokenize(SENTENCES), keep="sentences")
        scores, rows = gpu.job(EMBED + SEARCH, tensors=tokenize([query]))
    for score, row in zip(scores, rows, strict=True):
        print(f"{score:.5f}  {SENTENCES[row]}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "What should I cook tonight?")
