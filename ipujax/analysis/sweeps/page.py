"""Render a sweep as a page of plots, with its table, that needs no network."""

import functools
import html
from collections.abc import Mapping, Sequence
from typing import Any

from ipujax.analysis.sweeps.cells import FIGURES, Figure, label, shown
from ipujax.analysis.sweeps.grid import identity

Rows = Sequence[Mapping[str, Any]]

_SYMBOLS = {"fits": "circle", "doubtful": "circle-open", "does not fit": "x"}
_LEGEND = "● fits, ○ doubtful, ✖ does not fit. A point that failed is only in the table."
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70rem; margin: auto; padding: 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: 0.2rem 0.7rem; text-align: left; border-bottom: 1px solid #ddd }
td:not(:last-child) { white-space: nowrap }
.trouble { color: #b3261e }
"""

_escaped = functools.partial(html.escape, quote=False)  # Plotly reads tags too, and knows no `&quot;`


def render(target: str, keys: Sequence[str], rows: Rows, cells: list[list[str]], notes: list[str]) -> str:
    """Return the HTML. `cells` are the headings and then the `rows`, as people read them."""
    from plotly.io import to_html  # only pages need it

    drawn = [each for each in FIGURES if each.title and any(row[each.key] is not None for row in rows)]
    plots = (
        to_html(
            _plot(figure, keys, rows), include_plotlyjs=figure is drawn[0], full_html=False, validate=False
        )
        for figure in drawn
    )
    title = _escaped(f"Sweep of {shown(target)}")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            *(f"<p>{_escaped(text)}</p>" for text in (*notes, _LEGEND)),
            *plots,
            f"<table><tr>{_tagged('th', cells[0])}</tr>",
            *(_table_row(row, own) for row, own in zip(rows, cells[1:])),
            "</table></html>\n",
        ]
    )


def _plot(figure: Figure, keys: Sequence[str], rows: Rows) -> dict[str, Any]:
    """Plot a figure against the key with the most values, with a line for each setting of the others."""
    across = max(reversed(keys), key=lambda key: len({identity(row[key]) for row in rows}))
    is_numeric = all(type(row[across]) in (int, float) for row in rows)
    lines: dict[str, list[Mapping[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row[across]) if is_numeric else rows:
        lines.setdefault(label({key: row[key] for key in keys if key != across}), []).append(row)
    traces = [
        {
            "name": _escaped(name),
            "x": [row[across] if is_numeric else _escaped(shown(row[across])) for row in line],
            "y": [row[figure.key] for row in line],
            "text": [row["verdict"] for row in line],
            "mode": "lines+markers",
            "marker": {"size": 11, "symbol": [_SYMBOLS.get(row["verdict"], "circle") for row in line]},
            "hoverlabel": {"namelength": -1},
        }
        for name, line in lines.items()
        if any(row[figure.key] is not None for row in line)
    ]
    layout = {
        "title": {"text": figure.title},
        "height": 420,
        "showlegend": len(lines) > 1,
        "xaxis": {"title": {"text": across}, "type": "linear" if is_numeric else "category"},
        "yaxis": {"rangemode": "tozero", "exponentformat": "SI"},
    }
    return {"data": traces, "layout": layout}


def _table_row(row: Mapping[str, Any], cells: Sequence[str]) -> str:
    opening = "<tr>" if row["verdict"] in ("fits", "doubtful") else '<tr class="trouble">'
    return f"{opening}{_tagged('td', cells)}</tr>"


def _tagged(tag: str, cells: Sequence[str]) -> str:
    return "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells)
