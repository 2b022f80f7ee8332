"""Render one report, or two side by side, as a page that needs no network.

Plotly and the data travel as gzip in base64, which the browser inflates. That keeps the page small, and
no name of the user's is ever part of its markup.
"""

import base64
import functools
import gzip
import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from ipujax.report import comparison, findings
from ipujax.report.schema import Document
from ipujax.report.timeline import ReportTimeline, is_phased

_SCRIPTS = "verdict", "buffers", "heatmap", "memory", "lanes", "timeline", "modules", "operations", "main"


def render(reports: Sequence[Document], names: Sequence[str] = ()) -> str:
    """Return the HTML of one report, or of two with their comparison."""
    content = {
        "reports": [_view(data) for data in reports],
        "names": list(names),
        "comparison": _comparison_view(*reports) if len(reports) == 2 else None,
    }
    return assemble("profile", _SCRIPTS, content)


def assemble(kind: str, scripts: Sequence[str], content: dict[str, Any]) -> str:
    """Return the HTML of a page, in which these scripts of `assets` draw the `content`."""
    return Template(_asset("page.html")).substitute(
        kind=kind,
        style=_asset("page.css"),
        script="\n".join(_asset(f"{name}.js") for name in ("common", *scripts)),
        data=_packed(json.dumps(content, separators=(",", ":"), allow_nan=False).encode()),
        plotly=_plotly(),
    )


def framed(data: Document) -> str:
    """Return the page in a frame, which keeps its styles and scripts apart from a notebook's."""
    return (
        f'<iframe title="ipujax profile" sandbox="allow-scripts" srcdoc="{html.escape(render([data]))}" '
        'style="width: 100%; height: 760px; border: 0; resize: vertical"></iframe>'
    )


def _comparison_view(a: Document, b: Document) -> dict[str, Any]:
    compared = comparison.compare(a, b)
    return {
        "headline": comparison.headline(compared),
        "notes": compared["notes"],
        "tables": comparison.tables(compared),
    }


def _view(data: Document) -> dict[str, Any]:
    """Return the report, with all that the page would otherwise have to work out a second time."""
    timeline = ReportTimeline(data)
    return {
        **data,
        "verdict": findings.verdict(data),
        "headline": findings.headline(data),
        "likely_step": findings.likely_step(data),
        "throughput": findings.throughput(data),
        "rate": findings.rate(data),
        "shares": findings.kind_shares(data),
        "details": findings.details(data),
        "host_cause": next(iter(findings.host_causes(data)), None),
        "stages": findings.stages(data),
        "mesh_ipus": findings.mesh_ipus(data),
        "phases": findings.phase_seconds(data),
        "is_phased": is_phased(data),
        "ipu_names": findings.ipu_names(data),
        "fullest": findings.fullest_tile(data),
        "host_calls": [findings.only_waits_for_the_host(data, section) for section in data["sections"]],
        "operations": findings.operations(data),
        "timeline": {
            "runs": timeline.runs,
            "stalls": timeline.stalls,
            "spans": timeline.spans,
            "lengths": timeline.lengths_ps,
            "kinds": timeline.phases_ps,
            "working": timeline.working_ps,
            "host_wait": timeline.host_wait_ps,
        },
    }


def _asset(name: str) -> str:
    return files("ipujax.report").joinpath("assets", name).read_text("utf-8")


@functools.cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs  # only pages need it

    return _packed(get_plotlyjs().encode())


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()
