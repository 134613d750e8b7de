"""A kernel's profile, as text."""

from gpujobs.core.profiles import Occupancy, Profile


def profile_text(profile: Profile) -> str:
    rows = {
        "blocks": _count(profile["blocks"], f" of {profile['block_size']} threads"),
        "largest block": f"{profile['max_block']:,} threads, in warps of {profile['warp_size']}",
        "multiprocessors": f"{profile['multiprocessors']:,}",
        "registers": _count(profile["registers"], " for each thread"),
        "private memory": _count(profile["private_bytes"], " bytes for each thread"),
        "shared memory": f"{profile['shared_bytes']:,} bytes for each block",
    }
    if occupancy := profile["occupancy"]:
        rows["occupancy"] = occupancy_text(occupancy)
        allowed = ", ".join(f"{_words(resource)} {limit}" for resource, limit in occupancy["limits"].items())
        rows["blocks at once"] = f"{occupancy['blocks']} on each multiprocessor; each limit allows: {allowed}"
    if counters := profile.get("counters"):
        rows["active warps"] = f"{counters['occupancy']:.0%}"
        rows["memory"] = f"{counters['memory']:.0%} of its peak; DRAM {counters['dram']:.0%}"
        rows["compute"] = f"{counters['compute']:.0%} of its peak"
        rows["limited by"] = counters["limited_by"]
    return "\n".join([*(f"{label:<17}{text}" for label, text in rows.items() if text), *profile["notes"]])


def occupancy_text(occupancy: Occupancy) -> str:
    is_limited = occupancy["limited_by"] and occupancy["fraction"] < 1
    limiters = f", limited by {' and '.join(map(_words, occupancy['limited_by']))}" if is_limited else ""
    return f"{occupancy['fraction']:.0%}{limiters}"


def _count(number: int | None, unit: str) -> str:
    return "" if number is None else f"{number:,}{unit}"


def _words(resource: str) -> str:
    return resource.replace("_", " ")
