"""Format numbers as people read them."""


def size(count: float) -> str:
    """Format bytes, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def duration(seconds: float) -> str:
    """Format seconds to three digits, such as `12.5 ms`."""
    if seconds >= 1:
        count, unit = seconds, "s"
    elif seconds * 1e3 >= 1:
        count, unit = seconds * 1e3, "ms"
    else:
        count, unit = seconds * 1e6, "us"
    return f"{count:,.0f} {unit}" if count >= 999.5 else f"{count:.3g} {unit}"


def ipu_name(ipu: int, mesh_ipus: int) -> str:
    """Name an IPU of a plan, which stands for all those of its mesh."""
    first = ipu * mesh_ipus
    return f"IPU {first}" if mesh_ipus == 1 else f"IPUs {first}-{first + mesh_ipus - 1}"


def per_second(count: float) -> str:
    """Format a rate. A small one keeps its digits."""
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def throughput(samples_per_second: float) -> str:
    """Format samples per second, with the unit."""
    return f"{per_second(samples_per_second)} samples/s"


def counted(count: int, noun: str, ending: str = "s") -> str:
    """Put a count before a noun, in the plural unless it is 1."""
    return f"{count:,} {noun if count == 1 else noun + ending}"
