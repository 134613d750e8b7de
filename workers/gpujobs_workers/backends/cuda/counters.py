"""Reads a launch's hardware counters through CUPTI's range profiler, which NVIDIA's Python bindings lack."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_double, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import driver

from gpujobs.core.profiles import Counters
from gpujobs_workers.runtime.cuda_driver import checked
from gpujobs_workers.runtime.launcher import Clock
from gpujobs_workers.runtime.profiles import NoCounters, judge_counters

_METRICS = {
    "memory": b"gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "dram": b"gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "compute": b"sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "occupancy": b"sm__warps_active.avg.pct_of_peak_sustained_active",
}
"""Nsight Compute shows these as Memory, DRAM and Compute Throughput, and as Achieved Occupancy."""
_NAMES = {"names": (c_char_p * len(_METRICS))(*_METRICS.values()), "count": c_size_t(len(_METRICS))}

_MOST_PASSES = 32

_RANGE_PROFILER = 0
_RANGE_FOR_EACH_KERNEL = 1
_CALLER_REPLAYS = 3
_INSUFFICIENT_PRIVILEGES = 35


def read_counters(ordinal: int, replay: Callable[[Clock], None]) -> Counters:
    """Call `replay` once for each set of counters that the card can hold. It puts the context around its launch."""
    metrics = _metrics(ordinal)
    percentages = (c_double * len(_METRICS))()
    context = c_void_p(int(checked(driver.cuCtxGetCurrent())))
    profiler = c_void_p(_call("RangeProfilerEnable", context=context, made=c_void_p()).made)
    try:
        readings = _collect(profiler, metrics.configuration, replay)
    finally:
        _call("RangeProfilerDisable", profiler=profiler)
    sizes = {"nbytes": c_size_t(len(readings)), "range": c_size_t(0)}
    _call("ProfilerHostEvaluateToGpuValues", host=metrics.host, readings=readings, **sizes, **_NAMES, into=percentages)
    return judge_counters(**{name: value / 100 for name, value in zip(_METRICS, percentages, strict=True)})


class _Metrics(NamedTuple):
    host: c_void_p
    """CUPTI's object that works the metrics out from the chip's counters."""
    configuration: Any
    """Which counters to read in each pass."""
    lent: object
    """What `host` points to."""


@functools.cache
def _metrics(ordinal: int) -> _Metrics:
    _call("ProfilerInitialize")
    chip = c_char_p(_call("DeviceGetChipName", device=c_size_t(ordinal), name=c_char_p()).name)
    nbytes = _call("ProfilerGetCounterAvailability", context=c_void_p(), nbytes=c_size_t(), image=c_void_p()).nbytes
    available = ctypes.create_string_buffer(nbytes)
    _call("ProfilerGetCounterAvailability", context=c_void_p(), nbytes=c_size_t(nbytes), image=available)
    opened = _call("ProfilerHostInitialize", kind=c_int(_RANGE_PROFILER), chip=chip, image=available, made=c_void_p())
    host = c_void_p(opened.made)
    _call("ProfilerHostConfigAddMetrics", host=host, **_NAMES)
    nbytes = _call("ProfilerHostGetConfigImageSize", host=host, nbytes=c_size_t()).nbytes
    configuration = ctypes.create_string_buffer(nbytes)
    _call("ProfilerHostGetConfigImage", host=host, nbytes=c_size_t(nbytes), image=configuration)
    return _Metrics(host, configuration, (chip, available))


def _collect(profiler: c_void_p, configuration: Any, replay: Callable[[Clock], None]) -> Any:
    one_range = {"ranges": c_size_t(1), "nodes": c_uint32(1)}
    nbytes = _call(
        "RangeProfilerGetCounterDataSize", profiler=profiler, **_NAMES, **one_range, nbytes=c_size_t()
    ).nbytes
    readings = ctypes.create_string_buffer(nbytes)
    _call("RangeProfilerCounterDataImageInitialize", profiler=profiler, nbytes=c_size_t(nbytes), readings=readings)
    next_pass, is_done = 0, False

    @contextlib.contextmanager
    def counting() -> Iterator[None]:
        nonlocal next_pass, is_done
        _call(
            "RangeProfilerSetConfig",
            profiler=profiler,
            configuration_bytes=c_size_t(len(configuration)),
            configuration=configuration,
            reading_bytes=c_size_t(nbytes),
            readings=readings,
            ranges=c_int(_RANGE_FOR_EACH_KERNEL),
            replays=c_int(_CALLER_REPLAYS),
            ranges_in_pass=c_size_t(1),
            levels=c_uint16(1),
            least_level=c_uint16(1),
            next_pass=c_size_t(next_pass),
            level=c_uint16(1),
        )
        _call("RangeProfilerStart", profiler=profiler)
        try:
            yield
        finally:
            stop = _call("RangeProfilerStop", profiler=profiler, next_pass=c_size_t(), level=c_size_t(), done=c_uint8())
        next_pass, is_done = stop.next_pass, stop.done

    for _ in range(_MOST_PASSES):
        replay(counting)
        if is_done:
            _call("RangeProfilerDecodeData", profiler=profiler, dropped=c_size_t())
            return readings
    raise NoCounters(f"CUPTI wanted more than {_MOST_PASSES} launches")


def _call(function: str, **fields: Any) -> Any:
    """Call a function of CUPTI's, and return its one argument, a struct that has these fields in this order.

    Each such struct starts with its own size and a null pointer. An array is passed by its address.
    """
    values = [ctypes.cast(value, c_void_p) if isinstance(value, ctypes.Array) else value for value in fields.values()]
    layout = [("size", c_size_t), ("private", c_void_p), *zip(fields, map(type, values), strict=True)]
    struct = type(function, (ctypes.Structure,), {"_fields_": layout})
    last = getattr(struct, layout[-1][0])
    argument = struct(last.offset + last.size, None, *values)
    status = getattr(_library(), f"cupti{function}")(ctypes.byref(argument))
    if status == _INSUFFICIENT_PRIVILEGES:
        raise NoCounters("the driver keeps them for administrators, unless NVreg_RestrictProfilingToAdminUsers is 0")
    if status:
        name = c_char_p()
        _library().cuptiGetResultString(status, ctypes.byref(name))
        raise NoCounters(f"cupti{function} gave {name.value.decode() if name.value else status}")
    return argument


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise NoCounters("CUPTI is not installed; the extras cuda12 and cuda13 have it") from None
