"""Rewrites a model for ONNX Runtime's CUDA provider, without changing what it means."""

import copy
from typing import NamedTuple

from onnx import ModelProto

from gpujobs_workers.runtime.models.graphs import Types, infer_types, inline_functions, outline
from gpujobs_workers.runtime.models.rewrites.cuda_faults import (
    FAULTY_OPS,
    copy_loop_counts,
    expand_attention,
    has_means_of_halves,
    make_extremes_exact,
)
from gpujobs_workers.runtime.models.rewrites.host_scalars import pass_scalars_as_arguments


class Rewritten(NamedTuple):
    proto: bytes
    needs_deterministic_kernels: bool = False


def rewrite_for_cuda(proto: bytes) -> Rewritten:
    if not any(op.encode() in proto for op in ("Shape", "Size", *FAULTY_OPS)):
        return Rewritten(proto)
    model = inline_functions(ModelProto.FromString(proto))  # The types in a function depend on its caller.
    types = _types_of(model)
    if is_changed := expand_attention(model, types):
        model = inline_functions(model)
        types = _types_of(model)
    is_changed |= copy_loop_counts(model)
    is_changed |= make_extremes_exact(model, types)
    is_changed |= pass_scalars_as_arguments(model, types)
    return Rewritten(model.SerializeToString() if is_changed else proto, has_means_of_halves(model, types))


def _types_of(model: ModelProto) -> Types:
    return infer_types(outline(copy.deepcopy(model)), {})
