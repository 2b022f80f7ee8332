"""Where the IPU wins and loses: one traced function, planned for Bows and priced on an A100."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ipujax
from ipujax.analysis.bench import networks
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.analysis.roofline import roofline
from ipujax.train import RunConfig, decoding


class _Case(NamedTuple):
    label: str
    call: Callable[[], networks.ShapedCall]
    system: str = "bow"

    def planned(self) -> tuple[networks.ShapedCall, "ipujax.Report"]:
        call = self.call()
        step = ipujax.jit(call.fn, system=self.system, offload="auto", partials="float16")
        return call, step.report(*call.args)


class _Token(NamedTuple):
    """One call of `generate`'s step, with the host's round trip."""

    label: str
    config: RunConfig

    def planned(self) -> tuple[networks.ShapedCall, "ipujax.Report"]:
        work = decoding(self.config.replace(precision="float16", partials="float16", cache_length=256))
        return networks.ShapedCall(work.fn, work.arguments()), work.report()


def _tokens(title: str, model: str, system: str, rows: int, micro_batches: int) -> list[_Token]:
    resident = RunConfig(system=system).replace(model=model)
    many = resident.replace(batch_size=rows, micro_batches=micro_batches, schedule="continuous")
    return [
        _Token(f"{title} token, streamed", resident.replace(system="bow", offload="auto")),
        _Token(f"{title} token, resident", resident),
        _Token(f"{title} token, resident, batch {rows}", many),
    ]


_BASE, _HUGE = networks.bert("base"), networks.bert("large", layers=32, hidden=2560, heads=32)
WORKLOADS: dict[str, Sequence[_Case | _Token]] = {
    "bert": [
        _Case("BERT-Base, batch 1", partial(networks.inference, _BASE, 1)),
        _Case("BERT-Base, batch 32", partial(networks.inference, _BASE, 32)),
    ],
    "lstm": [
        _Case("LSTM 512, 100 steps, batch 1", partial(networks.lstm, 512, 100, 1)),
        _Case("LSTM 512, 100 steps, batch 256", partial(networks.lstm, 512, 100, 256)),
    ],
    "gnn": [_Case("GIN gradient, 128 molecules", partial(networks.gradient, networks.GIN, 4))],
    "embedding": [
        _Case("131,072 lookups, small table", partial(networks.embedding_bags, 2**19, 128, 4096, 32)),
        _Case("131,072 lookups, large table", partial(networks.embedding_bags, 2**25, 128, 4096, 32)),
    ],
    "language-model": [
        _Case("2.6B transformer, streamed", partial(networks.inference, _HUGE, 1)),
        _Case("2.6B transformer, over IPUs", partial(networks.inference, _HUGE, 1), "bow-pod16"),
    ],
    "gpt2": [_Token("GPT-2 token, resident", RunConfig(model="gpt2"))],
    "gpt2-xl": _tokens("GPT-2 XL", "gpt2-xl", "bow-pod16", 64, 16),
    "gptj": _tokens("GPT-J 6B", "gptj-6b", "bow-pod64", 128, 32),
    "llama": _tokens("Llama 7B", "llama-7b", "bow-pod64", 128, 32),
}


def _row(case: _Case | _Token) -> Row:
    call, report = case.planned()
    a100 = roofline(call.fn, *call.args)
    busy = {kind: seconds for kind, seconds in report.seconds.items() if kind != "idle"}
    return {
        "workload": case.label,
        "weight_mib": round(call.weight_bytes / 2**20),
        "ipus": len(set(report.stage_ipus)) * report.shards,
        "fits": report.fits,
        "mostly": max(busy, key=busy.__getitem__),
        "ipu_us": 1e6 * report.step_seconds,
        "a100_roofline_us": 1e6 * a100.seconds,
        "a100_kernels": a100.kernels,
        "speedup": a100.seconds / report.step_seconds,
    }


def _plot(figure: Any, rows: list[Row]) -> None:
    figure.set_figheight(max(4.5, 0.35 * len(rows)))
    axes, speedups = figure.subplots(), [row["speedup"] for row in rows]
    colors = ["C0" if speedup > 1 else "C1" for speedup in speedups]
    bars = axes.barh([row["workload"] for row in rows], [s - 1 for s in speedups], left=1, color=colors)
    axes.bar_label(bars, [f"{speedup:.2g}" for speedup in speedups], padding=3)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xscale="log", xlim=(min(1, *speedups) / 3, max(1, *speedups) * 3), xlabel="A100 time / IPU time")
    axes.set_title("Modeled Bow and A100")
    axes.invert_yaxis()


def run(parts: Sequence[str] = ()) -> list[ResultTable]:
    """Compare each workload with an A100. The `parts` are names of `WORKLOADS`."""
    cases = [case for name in chosen(parts, WORKLOADS) for case in WORKLOADS[name]]
    title = "One float16 call on modeled Bows, against one modeled A100"
    note = (
        "Inference unless it says gradient; encoders read 128 tokens. A decoder has a cache of 256, and only "
        "its IPU time includes a call from the host. The IPU uses float16 partial sums. "
        "`mostly` is its largest cost, and a speed-up is the A100's time over its own."
    )
    return [
        ResultTable("workloads", title, [_row(case) for case in progress(cases, "workloads")], note, _plot)
    ]
