"""Explains a launch's occupancy and counters. The driver says how many blocks fit, and this says why no more do."""

import math
from collections.abc import Mapping
from typing import Any

from gpujobs.core.graph import aligned
from gpujobs.core.profiles import Counters, Occupancy, Profile, Resource
from gpujobs_kernels.schedule import ceil_div

_REGISTER_GRAIN = 256
_BUSY = 0.6
"""A kernel that keeps nothing this busy spends its time waiting. Nsight Compute draws the line here too."""


class NoCounters(Exception):
    """The hardware counters cannot be read, for this reason."""


def cuda_occupancy(
    card: Mapping[str, Any], blocks: int, *, block_size: int, registers: int, shared_bytes: int
) -> Occupancy:
    """`card` has the fields of `cudaDeviceProp`, and `blocks` is the driver's answer for one multiprocessor."""
    most_warps = card["maxThreadsPerMultiProcessor"] // card["warpSize"]
    warps = ceil_div(block_size, card["warpSize"])
    limits: dict[Resource, int] = {}
    if registers:
        # Each of a multiprocessor's schedulers has registers of its own, which it gives out to whole warps.
        schedulers = 2 if (card["major"], card["minor"]) == (6, 0) else 4
        for_a_warp = aligned(registers * card["warpSize"], _REGISTER_GRAIN)
        limits["registers"] = card["regsPerMultiprocessor"] // schedulers // for_a_warp * schedulers // warps
    if for_a_block := aligned(shared_bytes + card["reservedSharedMemPerBlock"], 128 if card["major"] >= 8 else 256):
        limits["shared_memory"] = card["sharedMemPerMultiprocessor"] // for_a_block
    limits["block_size"] = most_warps // warps
    limits["block_count"] = card["maxBlocksPerMultiProcessor"]
    limited_by = [resource for resource, limit in limits.items() if limit <= blocks]
    return Occupancy(fraction=blocks * warps / most_warps, blocks=blocks, limited_by=limited_by, limits=limits)


def judge_counters(*, memory: float, dram: float, compute: float, occupancy: float) -> Counters:
    if not math.isfinite(memory + dram + compute + occupancy):
        raise NoCounters("the card gave no values")
    counters = Counters(memory=memory, dram=dram, compute=compute, occupancy=occupancy, limited_by="latency")
    if max(memory, compute) >= _BUSY:
        counters["limited_by"] = "memory" if memory > compute else "compute"
    return counters


def with_notes(profile: Profile) -> Profile:
    """Add what the figures show about the launch's sizes."""
    notes, blocks, block_size = profile["notes"], profile["blocks"], profile["block_size"]
    if blocks and blocks < (multiprocessors := profile["multiprocessors"]):
        notes.append(f"The launch has blocks for only {blocks:,} of the {multiprocessors:,} multiprocessors.")
    if block_size and block_size % (warp_size := profile["warp_size"]):
        notes.append(f"The block size, {block_size:,}, is not a multiple of {warp_size}, so some lanes are idle.")
    if profile["occupancy"] and not profile["occupancy"]["limited_by"]:
        notes.append("Occupancy is limited by something that is not listed, such as barriers or clusters.")
    return profile
