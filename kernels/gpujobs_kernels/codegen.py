"""This module writes C that compiles as both CUDA and OpenCL.

An expression becomes the function `evaluate`, which the templates in sources/ call. Sizes, strides and offsets are
kernel parameters, so one compiled kernel serves every size.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from importlib import resources

from gpujobs.core.dtypes import ITEMSIZE, widened
from gpujobs_kernels.functions import link
from gpujobs_kernels.ir import Apply, Bundle, Node, Number, Parameter, Tensor, View, collapse, slots_read, walk
from gpujobs_kernels.schedule import Target

WIDEST_ACCESS_BYTES = 16

_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2"}
_PRELUDES = {
    "cuda": ("cuda.cu", "dtypes.cl", "scalars.cl", "complex.cu"),
    "opencl": ("opencl.cl", "dtypes.cl", "scalars.cl"),
}


@functools.cache
def read_source(name: str) -> str:
    return (resources.files("gpujobs_kernels") / "sources" / name).read_text()


@functools.lru_cache(maxsize=1024)
def _joined(*parts: str) -> str:
    """Join the parts of a source. The cache lets equal kernels share one string, which is stored and hashed once."""
    return "\n".join(parts)


def assemble(target: Target, macros: Mapping[str, object], *parts: str) -> str:
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return _joined(*map(read_source, _PRELUDES[target.runtime]), definitions, *parts)


def wrapping_type(dtype: str) -> str:
    """Return an unsigned type for integer arithmetic. Signed overflow is undefined, and narrow types promote to int."""
    return "ulong" if ITEMSIZE[dtype] == 8 else "uint"


class Runner:
    """A runner treats a tensor as `rows` by `columns`, and writes the code that computes neighbours in a row.

    A thread computes up to `width` neighbours, which are its lanes. By default they fill one memory access. An axis in
    `apart` is never merged with the axis before it. The lanes are `spacing` columns apart.

    The value of a bundle is a struct with the members `r0`, `r1`… The function `store` writes them `into` their views.
    """

    def __init__(
        self,
        tensor: Tensor | Bundle,
        apart: Sequence[int] = (),
        width: int | None = None,
        *,
        into: Sequence[View] = (),
        spacing: int = 1,
    ) -> None:
        self._is_bundle = isinstance(tensor, Bundle)
        bundle = tensor if isinstance(tensor, Bundle) else Bundle(tensor.shape, walk(tensor.node), [tensor.node])
        _, self._nodes, self._roots = bundle
        self.dtype = self._roots[0].dtype
        self._into = into
        self._spacing = spacing
        views = [*(node for node in self._nodes if isinstance(node, View)), *into]
        self._shape, strides = collapse(tensor.shape, [view.strides for view in views], apart)
        self._strides = dict(zip(views, strides, strict=True))
        self.rows, self.columns = math.prod(self._shape[:-1]), self._shape[-1]

        stored = [view for view in views if view.slot is not None]
        streamed = [view for view in stored if self._strides[view][-1] == 1]
        widest = width or min(WIDEST_ACCESS_BYTES // ITEMSIZE[root.dtype] for root in self._roots)
        self.width = min([widest, *(WIDEST_ACCESS_BYTES // ITEMSIZE[view.dtype] for view in streamed)])
        starts = [(view.offset, *(shift.unit for shift in view.shifts), *self._strides[view][:-1]) for view in streamed]
        self.aligned = all(n % self.width == 0 for terms in starts for n in terms)
        """This is true if every full run of lanes can be read in one access."""
        self.is_strided = any(self._strides[view][-1] not in (0, 1) for view in stored) or any(
            isinstance(node, Apply) and node.table is not None for node in self._nodes
        )
        """This is true if some operand is gathered, or its neighbours do not lie side by side."""

        written = {view.slot for view in into}
        shared = written & slots_read(self._nodes) if into else written
        self._buffers: dict[str, tuple[str, int]] = {}
        self._numbers: dict[str, Parameter] = {f"size{axis}": size for axis, size in enumerate(self._shape)}
        named = [(f"x{i}", node, "const ") for i, node in enumerate(self._nodes)]
        for name, node, constness in (*named, *((f"y{i}", view, "") for i, view in enumerate(into))):
            if isinstance(node, Number):
                self._numbers[name] = node.value
                continue
            if isinstance(node, View):
                self._numbers[f"{name}_offset"] = node.start
                self._numbers |= {f"{name}_step{axis}": step for axis, step in enumerate(self._strides[node])}
            if (slot := node.slot if isinstance(node, View) else node.table) is not None:
                kind = f"__global {constness}s_{node.dtype}*{'' if slot in shared else ' restrict'}"
                self._buffers[name] = kind, slot
        self.slots = tuple(slot for _, slot in self._buffers.values())
        self.numbers = tuple(self._numbers.values())

    def source(self, target: Target, *parts: str, **macros: object) -> str:
        """Return a kernel's whole source. `parts` are the template and whatever it needs besides `evaluate`."""
        parameters = {name: kind for name, (kind, _) in self._buffers.items()} | dict.fromkeys(self._numbers, "long")
        macros.setdefault("THREADS", target.threads)
        macros |= {
            "WIDTH": self.width,
            "SPACING": self._spacing,
            "RANK": len(self._shape),
            "PARAMETERS": ", ".join(f"{kind} {name}" for name, kind in parameters.items()),
            "ARGUMENTS": ", ".join(parameters),
        }
        types = [
            f"DEFINE_PACK({dtype}, {_WORDS.get(self.width * ITEMSIZE[dtype], 'uint4')})"
            for dtype in sorted({self.dtype, *(view.dtype for view in self._strides)})
        ]
        if self._is_bundle:
            members = " ".join(f"t_{root.dtype} r{i};" for i, root in enumerate(self._roots))
            types.append(f"typedef struct {{ {members} }} value_t;")
        else:
            macros |= {
                "value_t": f"t_{self.dtype}",
                "stored_t": f"s_{self.dtype}",
                "STORE_RESULT(to, values, count, packed)": f"STORE({self.dtype}, to, values, count, packed)",
            }
        functions = [self._evaluate(), self._store()] if self._into else [self._evaluate()]
        return assemble(target, macros, read_source("lanes.cl"), *types, *functions, *parts)

    def _evaluate(self) -> str:
        before, packed, unpacked, each_lane = (list[str]() for _ in range(4))
        functions: dict[tuple[object, ...], str] = {}
        definitions = []
        names: dict[Node, str] = {}
        for i, node in enumerate(self._nodes):
            names[node] = f"x{i}" if isinstance(node, Number) else f"v{i}"
            if isinstance(node, Apply):
                signature = node.formula, node.dtype, node.table is None, *(each.dtype for each in node.arguments)
                if signature not in functions:
                    functions[signature] = f"compute{len(functions)}"
                    definitions.append(define(functions[signature], node))
                arguments = [names[argument] for argument in node.arguments] + [f"x{i}"] * (node.table is not None)
                each_lane.append(f"const t_{node.dtype} v{i} = {functions[signature]}({', '.join(arguments)});")
            elif isinstance(node, View):
                position, step = self._locate(f"x{i}", node)
                if node.slot is None:
                    each_lane.append(f"const long v{i} = {position} + (lane < count ? lane : 0) * {step};")
                    continue
                before.append(f"x{i} += {position}; pack_{node.dtype} p{i};")
                (unpacked if step == "1" else before).append(f"GATHER(p{i}, x{i}, {step}, count)")
                if step == "1":
                    packed.append(f"p{i} = *(__global const pack_{node.dtype}*)x{i};")
                each_lane.append(f"const t_{node.dtype} v{i} = decode_{node.dtype}(p{i}.at[lane]);")
        for i, root in enumerate(self._roots):
            each_lane.append(f"values[lane]{f'.r{i}' if self._is_bundle else ''} = {names[root]};")
        loads = f"if (packed) {{ {' '.join(packed)} }} else {{ {' '.join(unpacked)} }}"
        return "\n".join([*definitions, self._function("evaluate", *before, loads, "EACH_LANE {", *each_lane, "}")])

    def _store(self) -> str:
        lines = []
        for i, view in enumerate(self._into):
            position, step = self._locate(f"y{i}", view)
            lines.append(f"y{i} += {position}; t_{view.dtype} r{i}[WIDTH]; EACH_LANE r{i}[lane] = values[lane].r{i};")
            if step == "1":
                lines.append(f"STORE({view.dtype}, y{i}, r{i}, count, packed)")
            else:
                lines.append(f"SCATTER({view.dtype}, y{i}, {step}, r{i}, count)")
        return self._function("store", *lines)

    def _function(self, name: str, *lines: str) -> str:
        head = f"INLINE void {name}(PARAMETERS, ulong row, long column, int count, bool packed, value_t* values) {{"
        inner = range(len(self._shape) - 2, 0, -1)
        indices = [f"const long i{axis} = row % size{axis}; row /= size{axis};" for axis in inner]
        return "\n".join([head, *indices, *lines, "}"])

    def _locate(self, name: str, view: View) -> tuple[str, str]:
        """Return the C for the position of a view's first lane, and for the step from one lane to the next."""
        last = len(self._shape) - 1
        indices = [*(f"i{axis}" if axis else "row" for axis in range(last)), "column"]
        step = {0: "0", 1: "1"}.get(self._strides[view][-1], f"{name}_step{last}")
        steps = [*(f"{name}_step{axis}" for axis in range(last)), step]
        position = " + ".join([f"{name}_offset", *map("(long){} * {}".format, indices, steps)])
        return position, step if self._spacing == 1 else f"({step} * SPACING)"


def define(name: str, node: Apply) -> str:
    """Write a node's formula as a C function."""
    parameters = [f"t_{each.dtype} {letter}" for letter, each in zip("abcde", node.arguments, strict=False)]
    if node.table is not None:
        parameters.append(f"__global const s_{node.dtype}* table")
    operand = node.arguments[-1].dtype if node.arguments else node.dtype
    functions, formula = link(node.formula, operand, wrapping_type(operand))
    result = f"(t_{node.dtype})({formula})"
    if widened(node.dtype) != node.dtype:
        # A 16-bit result is rounded even if it is never stored, so that fusion does not change its value.
        result = f"decode_{node.dtype}(encode_{node.dtype}({result}))"
    types = f"typedef t_{operand} T; typedef {wrapping_type(operand)} U;"
    return f"{functions}INLINE t_{node.dtype} {name}({', '.join(parameters) or 'void'}) {{ {types} return {result}; }}"
