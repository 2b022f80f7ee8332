"""Draw a page of each tensor's exponents against its type's range. It has no script, and names stay text."""

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template

import jax.numpy as jnp

from ipujax.numerics.recording import EXPONENTS
from ipujax.numerics.tensors import NarrowTensor
from ipujax.report.units import counted

_TITLES = {"forward": "Forward pass", "backward": "Backward pass", "update": "Update"}
_COLUMNS = "Operation", "Line", "Type", "Values", "Overflows", "NaNs", "Underflows", "Largest"
_TICKS = range(EXPONENTS.start + 8, EXPONENTS.stop, 16)


def render(
    headline: str, remedies: Sequence[str], tensors: Sequence[NarrowTensor], first: NarrowTensor | None
) -> str:
    """Return the page, with a section for each pass and a group for each module."""
    phases = {phase: [tensor for tensor in tensors if tensor.phase == phase] for phase in _TITLES}
    return Template(files("ipujax.numerics").joinpath("page.html").read_text("utf-8")).substitute(
        verdict="bad" if first else "good",
        headline=escape(headline),
        remedies="".join(f"<li>{escape(remedy)}</li>" for remedy in remedies),
        sections="\n".join(_section(phase, own, first) for phase, own in phases.items() if own),
    )


def _section(phase: str, tensors: Sequence[NarrowTensor], first: NarrowTensor | None) -> str:
    modules: dict[str, list[NarrowTensor]] = {}
    for tensor in tensors:
        modules.setdefault(tensor.module, []).append(tensor)
    groups = "\n".join(_group(module, own, first) for module, own in modules.items())
    return f'<section id="{phase}"><h2>{_TITLES[phase]}</h2>{groups}</section>'


def _group(module: str, tensors: Sequence[NarrowTensor], first: NarrowTensor | None) -> str:
    """A module's summary draws all its tensors together. That of the first failure starts open."""
    failures = sum(tensor.overflows + tensor.invalid for tensor in tensors)
    underflows = sum(tensor.underflows for tensor in tensors)
    notes = [f"<span>{counted(len(tensors), 'tensor')}</span>"]
    if failures:
        notes.append(f'<span class="bad">{failures:,} overflowed or NaN</span>')
    if underflows:
        notes.append(f'<span class="lost">{underflows:,} rounded to zero</span>')
    name = escape(module or "Outside any module")
    header = "".join(f"<th>{column}</th>" for column in _COLUMNS)
    rows = "\n".join(_row(tensor, tensor is first) for tensor in tensors)
    return (
        f"<details{' open' if first in tensors else ''}><summary><b>{name}</b>"
        f"{''.join(notes)}{_chart(tensors)}</summary>"
        f'<div class="scroll"><table><tr>{header}<th>{_axis()}</th></tr>{rows}</table></div></details>'
    )


def _row(tensor: NarrowTensor, is_first: bool) -> str:
    texts = tensor.operation, tensor.source, tensor.dtype, *tensor.figures()
    cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
    return f"<tr{' class=first' if is_first else ''}>{cells}<td>{_chart([tensor])}</td></tr>"


def _axis() -> str:
    places = {tick: EXPONENTS.index(tick) / len(EXPONENTS) for tick in _TICKS}
    ticks = "".join(f'<i style="left: {place:.1%}">2<sup>{tick}</sup></i>' for tick, place in places.items())
    return f'<div class="axis">{ticks}</div>'


def _chart(tensors: Sequence[NarrowTensor]) -> str:
    """Draw a bar for each exponent over the narrowest type's range, and a line at the largest value."""
    limits = min((jnp.finfo(tensor.dtype) for tensor in tensors), key=lambda each: float(each.max))
    least, normal, most = (
        math.log2(float(x)) for x in (limits.smallest_subnormal, limits.smallest_normal, limits.max)
    )
    shares = dict.fromkeys(EXPONENTS, 0.0)
    for tensor in tensors:
        sampled = sum(tensor.histogram.values())
        for exponent, count in tensor.histogram.items():
            shares[exponent] += tensor.size * count / sampled
    tallest = max(shares.values())
    shapes = [_rect("subnormal", least, normal - least, 1), _rect("normal", normal, most - normal, 1)]
    for exponent, share in shares.items():
        if share:
            kind = "over" if exponent > most else "under" if exponent < least - 1 else "within"
            shapes.append(_rect(kind, exponent, 0.9, max(math.sqrt(share / tallest), 0.08)))
    if largest := max(tensor.largest for tensor in tensors):
        shapes.append(_rect("largest", min(max(math.log2(largest), EXPONENTS[0]), EXPONENTS[-1]), 0.25, 1))
    return (
        f'<svg viewBox="{EXPONENTS.start} 0 {len(EXPONENTS)} 1" preserveAspectRatio="none" role="img" '
        f'aria-label="Exponents against the range of {limits.dtype}">{"".join(shapes)}</svg>'
    )


def _rect(kind: str, x: float, width: float, height: float) -> str:
    return (
        f'<rect class="{kind}" x="{x:.4g}" y="{1 - height:.2f}" width="{width:.4g}" height="{height:.2f}"/>'
    )
