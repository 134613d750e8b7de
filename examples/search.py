"""Similarity search. The corpus goes to the device once; each query then sends one vector, and gets ten rows back.

python examples/search.py [ROWS]
"""

import sys

import numpy as np

import gpujobs

WIDTH = 384


def main(rows: int = 200_000) -> None:
    random = np.random.default_rng(0)
    embeddings = random.standard_normal((rows, WIDTH), np.float32)
    with gpujobs.Client() as gpu:
        corpus = gpu.array(embeddings)
        corpus /= np.linalg.norm(corpus, axis=1, keepdims=True)  # Computed with the first query, and kept.
        for row in random.integers(rows, size=3):
            query = embeddings[row] + random.standard_normal(WIDTH, np.float32)
            scores, found = gpu.fetch((corpus @ (query / np.linalg.norm(query))).top_k(k=10))
            print(f"row {row} with noise is nearest to row {found[0]}; the best scores are {scores[:3].round(2)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
