"""How a comparison of float8 with wider types is shown."""

from typing import TYPE_CHECKING, Any

from ipujax.columns import table

if TYPE_CHECKING:
    from ipujax.train.inference.float8 import CallCost, Comparison


def as_text(found: "Comparison") -> str:
    """Return the comparison as a table, with a line for each change in the answers."""
    rows: list[tuple[str, ...]] = [("", "call, us", "without the host, us", "weights, KiB", "")]
    for name, cost in ("float16", found.float16), ("float8", found.float8):
        rows.append((name, *(f"{x:,.1f}" for x in _figures(cost)), "" if cost.fits else "does not fit"))
    gains = (f"{wide / narrow:.2f}x" for wide, narrow in zip(_figures(found.float16), _figures(found.float8)))
    change = found.change
    lines = [
        f"Modeled on {found.system.name}, for a batch of {found.rows:,}:",
        table([*rows, ("gain", *gains, "")], "<>>><"),
    ]
    if change.changed_answers is not None:
        counts = f"{change.changed_answers:,} of {change.answers:,}"
        share = change.changed_answers / change.answers
        lines.append(f"Answers that differ from {found.reference}'s: {counts} ({share:.1%})")
    if change.mean_change is not None:
        lines.append(f"Mean change in a probability or score: {change.mean_change:.2g}")
    if not found.system.has_float8:
        lines.append(f"{found.system.name} has no float8 unit, so it saves only room. Try --system c600.")
    return "\n".join(lines)


def _figures(cost: "CallCost") -> tuple[float, float, float]:
    return 1e6 * cost.seconds, 1e6 * cost.ipu_seconds, cost.weight_bytes / 2**10


def as_json(found: "Comparison") -> dict[str, Any]:
    """Return the comparison as `--json` gives it."""
    return {
        "system": found.system.name,
        "rows": found.rows,
        "modeled": {"float16": found.float16._asdict(), "float8": found.float8._asdict()},
        "reference": found.reference,
        **found.change._asdict(),
        "scales": {path: scales._asdict() for path, scales in found.scales.items()},
    }
