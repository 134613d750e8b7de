"""Whole NumPy programs, as people write them, with the inputs that `programs` times them on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpujobs.core.dtypes import Array


def kmeans(x: Any, centres: Any) -> Any:
    for _ in range(20):
        d = (x * x).sum(1)[:, None] - 2 * x @ centres.T + (centres * centres).sum(1)
        member = (d == d.min(axis=1, keepdims=True)).astype("f4")
        centres = member.T @ x / np.maximum(member.sum(0), 1)[:, None]
        float(centres.sum())
    return centres


def logistic(x: Any, y: Any, w: Any) -> Any:
    for i in range(200):
        p = 1 / (1 + np.exp(-(x @ w)))
        w = w - (0.1 / (1 + i)) * (x.T @ (p - y)) / len(y)
    return w


def logistic_watched(x: Any, y: Any, w: Any) -> Any:
    for i in range(200):
        p = 1 / (1 + np.exp(-(x @ w)))
        w = w - (0.1 / (1 + i)) * (x.T @ (p - y)) / len(y)
        float(((p - y) ** 2).mean())
    return w


def nbody(p: Any, v: Any) -> Any:
    for _ in range(20):
        d = p[None] - p[:, None]
        r = ((d * d).sum(-1) + 0.01) ** -1.5
        v = v + 1e-6 * (d * r[..., None]).sum(1)
        p = p + 1e-3 * v
    return p


def escape_time(cr: Any, ci: Any) -> Any:
    zr, zi, n = cr * 0, cr * 0, cr * 0
    for _ in range(100):
        inside = zr * zr + zi * zi < 4
        zr, zi = np.where(inside, zr * zr - zi * zi + cr, zr), np.where(inside, 2 * zr * zi + ci, zi)
        n = n + inside
    return n.sum(0)


def attention(q: Any, k: Any, v: Any) -> Any:
    for _ in range(10):
        s = q @ np.swapaxes(k, -1, -2) / 8
        e = np.exp(s - s.max(-1, keepdims=True))
        q = e / e.sum(-1, keepdims=True) @ v
    return q.sum((0, 1))


def long_formula(a: Any, b: Any) -> Any:
    """About 300 elementwise ops, whose terms are each used several times, as in a fitted physical law."""
    terms = [a, b, a * b, np.sqrt(a * a + 1)]
    for i in range(48):
        terms.append((0.3 + i / 100) * terms[-1] - terms[-3] * terms[i // 2] / (2 + terms[-2] * terms[-2]))
    return (terms[-1] + terms[-7]).sum(0)


def heat(u: Any) -> Any:
    u = u.copy()
    for _ in range(200):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u[0, :] = 1
    return u.sum(0)


def heat_for_jax(u: Any) -> Any:
    for _ in range(200):
        change = 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        u = u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + change).at[0, :].set(1)
    return u.sum(0)


def clipped_mean(x: Any) -> Any:
    x = x.copy()
    for _ in range(10):
        kept = x[np.abs(x - x.mean()) < 2 * x.std()]
        x[x > kept.max()] = kept.mean()
    return x.mean()


def history(x: Any) -> Any:
    """A small write to a large array, with a look at it in every pass."""
    log = np.zeros_like(x)
    for i in range(200):
        log[i] = x[i] * 2
        float(log[i, 0])
    return log.sum(0)


def option_prices(spot: Any, strike: Any) -> Any:
    """Price calls by Black and Scholes at twenty volatilities, with a tanh for the normal distribution."""

    def normal(z: Any) -> Any:
        return 0.5 + 0.5 * np.tanh(0.7978845608 * (z + 0.044715 * z**3))

    means = []
    for i in range(20):
        sigma = 0.1 + i / 50
        d = (np.log(spot / strike) + 0.03 + sigma**2 / 2) / sigma
        means.append((spot * normal(d) - strike * 0.9704 * normal(d - sigma)).mean())
    return np.stack(means)


def life(cells: Any) -> Any:
    for _ in range(50):
        around = sum(np.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        cells = ((around == 3) | ((cells == 1) & (around == 2))).astype("u1")
    return cells.sum(0)


def perceptron(x: Any, y: Any, w1: Any, w2: Any) -> Any:
    """Train two layers by gradient descent, with a softmax and its cross-entropy."""
    for _ in range(30):
        hidden = np.maximum(x @ w1, 0)
        scores = hidden @ w2
        p = np.exp(scores - scores.max(axis=1, keepdims=True))
        error = (p / p.sum(axis=1, keepdims=True) - y) / len(x)
        w1, w2 = w1 - 0.1 * (x.T @ (error @ w2.T * (hidden > 0))), w2 - 0.1 * (hidden.T @ error)
    return w2


def conjugate_gradient(b: Any) -> Any:
    """Solve a screened Poisson equation on a grid, with no matrix."""
    x, r, p, norm = np.zeros_like(b), b, b, (b * b).sum()
    for _ in range(50):
        padded = np.pad(p, 1)
        q = 4.1 * p - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]
        step = norm / (p * q).sum()
        x, r = x + step * p, r - step * q
        previous, norm = norm, (r * r).sum()
        p = r + norm / previous * p
    return x.sum(0)


def pagerank(sources: Any, targets: Any, degrees: Any) -> Any:
    rank = np.ones_like(degrees) / len(degrees)
    for _ in range(20):
        received = np.bincount(targets, (rank / degrees)[sources], len(degrees))
        rank = 0.15 / len(degrees) + 0.85 * received
    return rank[:1000]


class Workload(NamedTuple):
    program: Callable[..., Any]
    inputs: Callable[[int], tuple[Array, ...]]
    """Makes the inputs, with their long axes divided by a number."""
    for_jax: Callable[..., Any] | None
    """The program in a form that `jax.jit` can trace, if it has one."""
    tolerance: float = 1e-3
    """The largest error in the answer's norm, relative to it."""


def _normal(*shape: int, dtype: str = "f4") -> Array:
    values: Array = np.random.default_rng(shape).standard_normal(shape, np.dtype(dtype))
    return values


def _labelled(n: int) -> tuple[Array, ...]:
    x = _normal(1_000_000 // n, 64)
    return x, (x[:, 0] > 0).astype("f4"), _normal(64)


def _clustered(n: int) -> tuple[Array, ...]:
    x = _normal(1_000_000 // n, 64)
    return x, x[:100].copy()


def _classes(n: int) -> tuple[Array, ...]:
    x = _normal((1 << 18) // n, 64)
    return x, np.eye(10, dtype="f4")[x[:, :10].argmax(1)], _normal(64, 256) / 8, _normal(256, 10) / 16


def _links(n: int) -> tuple[Array, ...]:
    pages = (1 << 21) // n
    sources, targets = np.random.default_rng(0).integers(pages, size=(2, 16 * pages))
    return sources, targets, np.maximum(np.bincount(sources, minlength=pages), 1).astype("f8")


MAIN = [
    # A point that is nearly as close to two centres can go to either, and the later passes magnify that.
    Workload(kmeans, _clustered, kmeans, tolerance=0.1),
    Workload(logistic, _labelled, logistic),
    Workload(logistic_watched, _labelled, None),
    Workload(nbody, lambda n: tuple(_normal(2, 8192 // n, 3)), nbody),
    Workload(escape_time, lambda n: tuple(_normal(2, 4096 // n, 4096)), escape_time),
    Workload(attention, lambda n: tuple(_normal(3, 32, 2048 // n, 64)), attention),
    Workload(long_formula, lambda n: tuple(np.tanh(_normal(2, 4096 // n, 4096, dtype="f8"))), long_formula),
    Workload(heat, lambda n: (_normal(4096 // n, 4096),), heat_for_jax),
    Workload(clipped_mean, lambda n: (_normal((1 << 26) // n),), None),
]
ROUND_TRIPS = [Workload(history, lambda n: (_normal(max(16384 // n, 200), 16384),), None)]
OTHERS = [
    Workload(option_prices, lambda n: tuple(100 * np.exp(_normal(2, (1 << 24) // n) / 5)), option_prices),
    # XLA takes minutes to compile its 400 rolls.
    Workload(life, lambda n: ((_normal(8192 // n, 8192) > 0.5).astype("u1"),), None, tolerance=0),
    Workload(perceptron, _classes, perceptron),
    Workload(conjugate_gradient, lambda n: (_normal(4096 // n, 4096),), conjugate_gradient),
    Workload(pagerank, _links, None),
]
