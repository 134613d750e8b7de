"""A graph, step by step, into a schedule."""

from gpujobs._dtypes import ITEMSIZE, KIND
from gpujobs._elementwise import ELEMENTWISE
from gpujobs._graph import Graph, KernelStep, OpStep, Type
from gpujobs_kernels.codegen import convert
from gpujobs_kernels.expression import Apply, Tensor, View
from gpujobs_kernels.matmul import matmul
from gpujobs_kernels.memory import as_buffer, as_view, copy
from gpujobs_kernels.schedule import Builder, Download, Schedule, Target, Upload, UserLaunch

OPS = frozenset({"zeros", "ones", "matmul", "kernel", *ELEMENTWISE})


def lower(graph: Graph, target: Target) -> Schedule:
    builder = Builder(target)
    tensors: dict[int, Tensor] = {}
    for each in graph.inputs:
        dtype, shape = graph.types[each.value].dtype, graph.types[each.value].shape
        slot = builder.new_slot(each.count * ITEMSIZE[dtype])
        if each.count:
            builder.emit(Upload((slot,), each, dtype))
        tensors[each.value] = Tensor(shape, View(dtype, slot, each.strides))

    for step in graph.steps:
        if isinstance(step, KernelStep):
            _user_kernel(builder, step, graph, tensors)
        else:
            inputs = [convert(tensors[value], dtype) for value, dtype in zip(step.inputs, step.dtypes, strict=True)]
            result = _op(builder, step, inputs, graph.types[step.outputs[0]])
            tensors[step.outputs[0]] = Tensor(result.shape, as_view(builder, result))

    for position, value in enumerate(graph.outputs):
        if graph.types[value].size:
            builder.emit(Download((as_buffer(builder, tensors[value]),), position))
    return builder.finish()


def _op(builder: Builder, step: OpStep, inputs: list[Tensor], result: Type) -> Tensor:
    match step.op:
        case "zeros" | "ones":
            return Tensor(result.shape, Apply(result.dtype, "0" if step.op == "zeros" else "1"))
        case "matmul":
            return matmul(builder, inputs[0], inputs[1], result.shape, **step.params)
        case _:
            formula = ELEMENTWISE[step.op].formula(KIND[step.dtypes[-1]])
            arguments = tuple(each.broadcast(result.shape).node for each in inputs)
            return Tensor(result.shape, Apply(result.dtype, formula, arguments))


def _user_kernel(builder: Builder, step: KernelStep, graph: Graph, tensors: dict[int, Tensor]) -> None:
    slots = []
    for argument in step.arguments:
        if argument.result is not None:
            result = graph.types[argument.result]
            zeros = Tensor(result.shape, Apply(result.dtype, "0"))
            tensors[argument.result] = copy(builder, zeros if argument.source is None else tensors[argument.source])
            slots.append(as_view(builder, tensors[argument.result]).slot)
        elif argument.source is not None:
            slots.append(as_buffer(builder, tensors[argument.source]))
    builder.emit(UserLaunch(tuple(slots), step))
