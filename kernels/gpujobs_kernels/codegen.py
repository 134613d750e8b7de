"""C for CUDA and OpenCL alike. An expression becomes the function `evaluate`, which the templates in sources/ call.

Sizes, strides and offsets are parameters, so the source, and with it the compiled kernel, serves every size.
"""

import functools
import math
from collections.abc import Mapping
from importlib import resources

from gpujobs._dtypes import ITEMSIZE, KIND
from gpujobs_kernels.expression import Apply, Node, Tensor, View, collapse, walk
from gpujobs_kernels.schedule import Target

WIDEST_ACCESS_BYTES = 16

_PRELUDES = {"cuda": ("cuda.cu", "dtypes.cl", "complex.cu"), "opencl": ("opencl.cl", "dtypes.cl")}


@functools.cache
def read_source(name: str) -> str:
    return (resources.files("gpujobs_kernels") / "sources" / name).read_text()


def assemble(target: Target, macros: Mapping[str, object], *parts: str) -> str:
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return "\n".join([*map(read_source, _PRELUDES[target.language]), definitions, *parts])


def wrapping_type(dtype: str) -> str:
    """An unsigned type for arithmetic on integers: signed overflow is undefined, and narrow types promote to signed."""
    return "ulong" if ITEMSIZE[dtype] == 8 else "uint"


def convert(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    formula = "a != 0" if dtype == "bool" else "a"
    return Tensor(tensor.shape, Apply(dtype, formula, (tensor.node,)))


class Evaluator:
    """A tensor seen as `rows` of `columns`, with the code that computes any run of lanes in a row."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        self._nodes = walk([tensor.node])
        self._views = [node for node in self._nodes if isinstance(node, View)]
        self._shape, self._strides = collapse(tensor.shape, [view.strides for view in self._views])
        self.rows, self.columns = math.prod(self._shape[:-1]), self._shape[-1]

        streamed = [(view, strides) for view, strides in self._layouts() if strides[-1] == 1]
        self.width = WIDEST_ACCESS_BYTES // max(ITEMSIZE[each.dtype] for each in (tensor.node, *dict(streamed)))
        self.aligned = all(n % self.width == 0 for view, strides in streamed for n in (view.offset, *strides[:-1]))
        """Whether every full run of lanes can be read in one access."""

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(view.slot for view in self._views)

    @property
    def numbers(self) -> tuple[int, ...]:
        return (
            self._shape[0],
            *self._shape[1:-1],
            *(n for v, strides in self._layouts() for n in (v.offset, *strides)),
        )

    def source(self, target: Target, template: str, **macros: object) -> str:
        rank = len(self._shape)
        buffers = {f"x{i}": f"__global const s_{view.dtype}* restrict" for i, view in enumerate(self._views)}
        numbers = [f"size{axis}" for axis in range(max(rank - 1, 1))]
        numbers += [f"{name}_{what}" for name in buffers for what in ("offset", *(f"step{a}" for a in range(rank)))]
        parameters = buffers | dict.fromkeys(numbers, "long")
        macros |= {
            "THREADS": target.threads,
            "WIDTH": self.width,
            "RANK": rank,
            "PARAMETERS": ", ".join(f"{kind} {name}" for name, kind in parameters.items()),
            "ARGUMENTS": ", ".join(parameters),
            "value_t": f"t_{self.dtype}",
            "stored_t": f"s_{self.dtype}",
            "STORE_RESULT(to, values, count, packed)": f"STORE({self.dtype}, to, values, count, packed)",
        }
        packs = [
            f"DEFINE_PACK({dtype}, {min(self.width * ITEMSIZE[dtype], WIDEST_ACCESS_BYTES)})"
            for dtype in sorted({self.dtype, *(view.dtype for view in self._views)})
        ]
        return assemble(target, macros, read_source("lanes.cl"), *packs, self._function(), read_source(template))

    def _layouts(self) -> list[tuple[View, tuple[int, ...]]]:
        return list(zip(self._views, self._strides, strict=True))

    def _function(self) -> str:
        last = len(self._shape) - 1
        lines = []
        for axis in range(last - 1, 0, -1):
            lines.append(f"const long i{axis} = row % (ulong)size{axis}; row /= (ulong)size{axis};")
        indices = [*(f"i{axis}" if axis else "row" for axis in range(last)), "column"]

        whole, by_lane = [], []
        for i, (view, strides) in enumerate(self._layouts()):
            step = {0: "0", 1: "1"}.get(strides[-1], f"x{i}_step{last}")
            steps = [*(f"x{i}_step{axis}" for axis in range(last)), step]
            position = " + ".join(f"{index} * {each}" for index, each in zip(indices, steps, strict=True))
            lines += f"x{i} += x{i}_offset + {position};", f"pack_{view.dtype} p{i};"
            gather = f"GATHER(p{i}, x{i}, {step}, count)"
            if step == "1":
                whole.append(f"p{i} = *(__global const pack_{view.dtype}*)x{i};")
                by_lane.append(gather)
            else:
                lines.append(gather)
        lines += f"if (packed) {{ {' '.join(whole)} }}", f"else {{ {' '.join(by_lane)} }}", "EACH_LANE {"

        names: dict[Node, str] = {view: f"decode_{view.dtype}(p{i}.at[lane])" for i, view in enumerate(self._views)}
        functions: list[str] = []
        for node in self._nodes:
            if isinstance(node, Apply):
                name = f"v{len(functions)}"
                arguments = ", ".join(names[argument] for argument in node.arguments)
                lines.append(f"    const t_{node.dtype} {name} = compute_{name}({arguments});")
                functions.append(_define(f"compute_{name}", node))
                names[node] = name
        lines += f"    values[lane] = {names[self._nodes[-1]]};", "}"

        header = "INLINE void evaluate(PARAMETERS, ulong row, long column, int count, bool packed, value_t* values) {"
        return "\n".join([*functions, header, *(f"    {line}" for line in lines), "}"])


def _define(name: str, node: Apply) -> str:
    parameters = ", ".join(f"t_{each.dtype} {letter}" for letter, each in zip("abc", node.arguments, strict=False))
    operand = node.arguments[-1].dtype if node.arguments else node.dtype
    result = f"(t_{node.dtype})({node.formula})"
    if KIND[node.dtype] == "f" and ITEMSIZE[node.dtype] == 2:
        # Rounding every result, as NumPy does, makes the same values overflow whether or not steps are fused.
        result = f"decode_{node.dtype}(encode_{node.dtype}({result}))"
    types = f"typedef t_{operand} T; typedef {wrapping_type(operand)} U;"
    return f"INLINE t_{node.dtype} {name}({parameters or 'void'}) {{ {types} return {result}; }}"
