"""Arrays that stay on the service. Operations on them are only noted, until somebody asks for values.

Indexing and NumPy's functions are written in terms of these arrays, so the methods that lead there import them late.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpujobs._client import graph
from gpujobs._client.jobs import Fields, map_tensors
from gpujobs._client.runner import Runner
from gpujobs._client.session import BlockingSession
from gpujobs._client.tensors import as_array, dtype_name, type_of
from gpujobs.core.dtypes import NUMPY, Array, Shape
from gpujobs.core.ops import OPS, find_op
from gpujobs.core.ops.table import OLDER_NAMES

_VIEWS = {"reshape", "slice", "transpose"}
_METHODS = {"dot", "ravel", "squeeze", "swapaxes"}
"""NumPy's functions that its arrays also have as methods, besides those that are ops."""
_UNLIKE_NUMPY = {"concatenate", "einsum", "matmul"}
"""Ops whose parameters NumPy's function of the same name would not take."""


class RemoteArray(NDArrayOperatorsMixin):
    """Use it as a NumPy array. Every op is also a method, as in `x.softmax(axis=0)`; `np.asarray(x)` downloads it."""

    def __init__(self, runner: Runner, value: graph.LazyValue) -> None:
        self._runner = runner
        self._base: Callable[[], RemoteArray | None] = lambda: None
        """The array whose memory it would share in NumPy, while the caller has that."""
        self._become(value)

    @property
    def shape(self) -> Shape:
        return self._value.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY[self._value.type.dtype]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._value.type.size

    @property
    def nbytes(self) -> int:
        return self._value.type.nbytes

    @property
    def T(self) -> "RemoteArray":
        return self.transpose()

    def astype(self, dtype: Any, *, copy: bool = True) -> "RemoteArray":
        return self.copy() if dtype_name(dtype) == self.dtype.name else one("astype", self, dtype=dtype)

    def copy(self) -> "RemoteArray":
        return RemoteArray(self._runner, self._value)

    def reshape(self, *shape: Any) -> "RemoteArray":
        return one("reshape", self, shape=shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "RemoteArray":
        return one("transpose", self, axes=axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> "RemoteArray":
        return self.reshape(-1).copy()

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(
                f"an array of shape {self.shape} is not one value; reduce it first, as with any() or all()"
            )
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        is_op = name in OPS and bool(OPS[name].inputs)
        if not (is_op or name in _METHODS) or name == "sort":  # NumPy's method sorts in place.
            raise AttributeError(f"a remote array has no {name!r}; np.asarray(x) downloads it")
        function = None if name in _UNLIKE_NUMPY else getattr(np, name, None)
        return functools.partial(function if callable(function) else functools.partial(apply, name), self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["RemoteArray"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __getitem__(self, index: Any) -> "RemoteArray":
        from gpujobs._client.indexing import select

        return select(self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        raise TypeError("a remote array's items cannot be assigned to; make a new one with np.where or np.concatenate")

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"RemoteArray(shape={self.shape}, dtype={self.dtype})"

    def __copy__(self) -> "RemoteArray":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "RemoteArray":
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a remote array cannot be had without a copy")
        if not isinstance(session := self._runner.session, BlockingSession):
            raise TypeError("this would block the event loop; use `await client.fetch(x)`")
        return np.asarray(session.deliver(self._runner.fetch([self._value]))[0], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        from gpujobs._client.functions import call_ufunc

        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from gpujobs._client.functions import call_function

        return call_function(function, args, kwargs)

    def _check_writable(self) -> None:
        if self._base() is not None:
            raise ValueError("in NumPy this would change the array that it is a view of; write to its copy() instead")

    def _become(self, value: graph.LazyValue) -> None:
        self._value, self._held = value, value.hold()


def _in_place(name: str) -> Callable[[RemoteArray, object], object]:
    """Where NumPy would have a scalar, which never changes, `+=` only rebinds the name."""
    changing, plain = (getattr(NDArrayOperatorsMixin, f"__{prefix}{name}__") for prefix in ("i", ""))
    return lambda self, other: (changing if self.ndim else plain)(self, other)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor"):
    setattr(RemoteArray, f"__i{_name}__", _in_place(_name))


def apply(op: str, /, *inputs: Any, **params: Any) -> Any:
    """An op on inputs of which at least one is remote: its result, or a tuple of them."""
    runner = next(each._runner for each in inputs if isinstance(each, RemoteArray))
    return apply_on(runner, op, inputs, params)


def one(op: str, /, *inputs: Any, **params: Any) -> RemoteArray:
    result: RemoteArray = apply(op, *inputs, **params)
    return result


def apply_on(runner: Runner, op: str, inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
    declared, params = find_op(op), {OLDER_NAMES.get(name, name): each for name, each in params.items()}
    if any(name in params for name in declared.nameable):  # As in `x.layer_norm(bias=b)`.
        named = declared.inputs[len(inputs) :]
        inputs, params = [*inputs, *map(params.get, named)], {key: params[key] for key in params.keys() - set(named)}
    if params.get("dtype") is not None:
        params = {**params, "dtype": dtype_name(params["dtype"])}
    if any(each is None for each in inputs[: None if declared.variadic else declared.required]):
        raise TypeError(f"None cannot be an input of {op}")
    operands = [_operand(runner, each, inputs) for each in inputs]
    results = [RemoteArray(runner, each) for each in graph.apply(op, operands, params)]
    if op in _VIEWS and isinstance(whole := inputs[0], RemoteArray):
        results[0]._base = weakref.ref(whole) if whole._base() is None else whole._base
    return results[0] if len(results) == 1 else tuple(results)


def value_of(runner: Runner, array: RemoteArray) -> graph.LazyValue:
    if array._runner is not runner:
        raise ValueError("this array belongs to another client; download it with np.asarray first")
    return array._value


def with_values(runner: Runner, job: Fields) -> Fields:
    """The job as a runner takes it, with each remote array's value in its place."""
    changed: Fields = map_tensors(job, lambda each: value_of(runner, each) if isinstance(each, RemoteArray) else each)
    return changed


def as_local_or_remote(value: Any) -> Any:
    return value if isinstance(value, RemoteArray) else as_local(value)


def as_local(value: Any) -> Array:
    """As `as_array`, which would download any remote arrays in it."""
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), RemoteArray):
            raise TypeError("this would download a remote array; join them with np.stack, or use np.asarray first")
        if isinstance(each, list | tuple):
            pending += each
    return as_array(value)


def _operand(runner: Runner, each: Any, beside: Sequence[Any]) -> graph.Operand:
    if isinstance(each, RemoteArray):
        return value_of(runner, each)
    if each is None or type(each) in (bool, int, float):
        bare: graph.Operand = each
        return bare
    if type(each) is complex:  # A job has no bare complex numbers, so it gets here the dtype that NumPy would give it.
        each = np.array(each, np.result_type(each, *[other.dtype for other in beside if hasattr(other, "dtype")]))
    array = as_local(each).copy()  # The caller may change it before it is sent.
    return graph.LazyValue(type_of(array), array)
