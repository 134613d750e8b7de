"""Finds out whether one row of a model's inputs can change another row of its outputs, which rules out batching."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from gpujobs.core.dtypes import KIND, NUMPY, Array
from gpujobs.core.errors import InvalidJob, brief
from gpujobs.core.models import Interface, Port
from gpujobs_workers.runtime.models.interface import find_all

_ONE_SCALE_FOR_ALL_ROWS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
"""These need no trial, and a trial's values might leave their scale as it is."""
_OPEN_SIZES = (8, 64, 224)
"""What an open axis other than the first is given. The first size that the model runs with is used."""
_LARGEST_INPUT = 1 << 24


def check_rows_are_independent(file: memoryview, interface: Interface, runtime: Any) -> None:
    """Raise if the model is seen to mix rows. One that fails on made-up inputs, or is random, passes."""
    for node in find_all(ModelProto.FromString(file), NodeProto):
        if node.op_type in _ONE_SCALE_FOR_ALL_ROWS:
            raise _refusal(f"its {node.op_type} takes one scale from all rows", "quantize it statically, or ")
    for size in _OPEN_SIZES:
        try:
            changed = _output_that_mixes_rows(interface, runtime, size)
        except Exception:  # ONNX Runtime's exceptions have no common base.
            continue
        if changed is not None:
            raise _refusal(f"a row of {brief(changed)} changed when only another row of the inputs did")
        return


def _output_that_mixes_rows(interface: Interface, runtime: Any, size: int) -> str | None:
    """Every run has the same shapes, and the row that is compared keeps its place, so rounding is the same too."""
    random = np.random.default_rng(0)
    names = [port.name for port in interface.outputs]
    inputs = {port.name: _two_rows(port, size, random) for port in interface.inputs}
    before, again = (runtime.run(names, inputs) for _ in range(2))
    for kept in (0, 1):
        for scale in (100, -100):
            after = runtime.run(names, {name: _disturbed(rows, 1 - kept, scale) for name, rows in inputs.items()})
            for name, first, second, third in zip(names, before, again, after, strict=True):
                is_comparable = first.shape[:1] == (2,) and first.shape == third.shape and _agree(first, second)
                if is_comparable and not _agree(first[kept], third[kept]):
                    return name
    return None


def _two_rows(port: Port, size: int, random: np.random.Generator) -> Array:
    """Integers may be indices or a mask, so they are 0 or 1."""
    shape = (2, *[axis if isinstance(axis, int) else size for axis in (port.shape or ())[1:]])
    if np.prod(shape, dtype=float) > _LARGEST_INPUT:
        raise MemoryError
    values = random.standard_normal(shape) if KIND[port.dtype] == "f" else random.integers(0, 2, shape)
    return np.asarray(values, NUMPY[port.dtype])


def _disturbed(rows: Array, row: int, scale: int) -> Array:
    changed = rows.copy()
    changed[row] = rows[row] * scale if rows.dtype.kind == "f" else rows[row] == 0
    return changed


def _agree(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)


def _refusal(evidence: str, remedy: str = "") -> InvalidJob:
    return InvalidJob(
        f"in a batch, one job would change another's results, since {evidence}; {remedy}store it without max_batch",
        field="max_batch",
    )
