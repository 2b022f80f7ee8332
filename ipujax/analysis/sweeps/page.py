"""Render a sweep as a page of plots, with its table, that needs no network."""

from collections.abc import Mapping, Sequence
from typing import Any

from ipujax.analysis.sweeps.cells import FIGURES, label, shown
from ipujax.analysis.sweeps.grid import identity
from ipujax.report.page import assemble


def render(
    target: str, keys: list[str], rows: Sequence[Mapping[str, Any]], cells: list[list[str]], notes: list[str]
) -> str:
    """Return the HTML. `cells` are the headings and then the `rows`, as people read them.

    The plots run along the key with the most values, with a line for each setting of the others.
    """
    across = max(reversed(keys), key=lambda key: len({identity(row[key]) for row in rows}))
    is_numeric = all(type(row[across]) in (int, float) for row in rows)
    drawn = [each for each in FIGURES if each.title and any(row[each.key] is not None for row in rows)]
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row[across]) if is_numeric else rows:
        line = lines.setdefault(label({key: row[key] for key in keys if key != across}), [])
        line.append({**row, "x": row[across] if is_numeric else shown(row[across])})
    content = {
        "title": f"Sweep of {shown(target)}",
        "notes": notes,
        "across": across,
        "lines": [(name, line) for name, line in lines.items() if any(row["verdict"] for row in line)],
        "figures": [(figure.key, figure.title) for figure in drawn],
        "cells": cells,
        "kinds": ["text"] * (len(keys) + 1) + ["number"] * len(FIGURES) + ["text"],
        "verdicts": [row["verdict"] for row in rows],
    }
    return assemble("sweep", ["sweep"], content)
