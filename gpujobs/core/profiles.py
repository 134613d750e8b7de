"""What `"profile": true` reports about a kernel's launch. CUDA's words are used for OpenCL too."""

from typing import Annotated, Literal, NotRequired

from msgspec import Meta
from typing_extensions import TypedDict

Resource = Literal["registers", "shared_memory", "block_size", "block_count"]


class Occupancy(TypedDict):
    """How many of a multiprocessor's warps the kernel can have at once, as a `fraction` and in `blocks`.

    `limits` has the number of blocks that each resource would allow by itself. `limited_by` names those that decide.
    """

    fraction: float
    blocks: int
    limited_by: list[Resource]
    limits: dict[Resource, int]


class Counters(TypedDict):
    """What the hardware counted during the launch. Each figure is a share of the card's peak.

    `memory` is for the busiest part of the memory system, caches included, and `compute` for the busiest part of a
    multiprocessor. `occupancy` is the share of warps that were active, on average.
    """

    memory: float
    dram: float
    compute: float
    occupancy: float
    limited_by: Literal["memory", "compute", "latency"]


class Profile(TypedDict):
    """A figure is null where the driver does not tell. `registers` and `private_bytes` are for each thread, and
    `shared_bytes` for each block."""

    block_size: int | None
    max_block: int
    warp_size: int
    blocks: int | None
    multiprocessors: int
    registers: int | None
    shared_bytes: int
    private_bytes: int | None
    occupancy: Occupancy | None
    counters: NotRequired[Counters]
    notes: Annotated[list[Annotated[str, Meta(max_length=1000)]], Meta(max_length=16)]
