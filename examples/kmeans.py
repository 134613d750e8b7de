"""k-means as ordinary NumPy code. Given a remote array, the same function runs on the service, in one job a pass.

python examples/kmeans.py [POINTS]
"""

import sys

import numpy as np

import gpujobs

CLUSTERS, WIDTH = 8, 16


def kmeans(points: np.ndarray, k: int, most_passes: int = 100) -> np.ndarray:
    centres = points[:k]
    for _ in range(most_passes):
        nearest = np.argmin(np.square(centres).sum(axis=1) - 2 * points @ centres.T, axis=1)
        members = (nearest == np.arange(k)[:, None]).astype(points.dtype)
        before, centres = centres, members @ points / np.maximum(members.sum(axis=1, keepdims=True), 1)
        if np.allclose(centres, before):
            break
    return np.asarray(centres)


def main(count: int = 1_000_000) -> None:
    random = np.random.default_rng(0)
    truth = random.uniform(-5, 5, (CLUSTERS, WIDTH)).astype(np.float32)
    points = truth[np.arange(count) % CLUSTERS] + random.standard_normal((count, WIDTH), np.float32)
    with gpujobs.Client() as gpu:
        centres = kmeans(gpu.array(points), CLUSTERS)
    print(f"the centres are within {abs(centres - truth).max():.2g} of the true ones")
    print(f"and within {abs(centres - kmeans(points, CLUSTERS)).max():.2g} of NumPy's own")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
