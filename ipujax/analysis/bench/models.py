"""Modeled training steps across chips and Pod sizes, and the latency of one inference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ipujax
from ipujax.analysis.bench import networks
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.train import RunConfig, workload


class _Model(NamedTuple):
    training: RunConfig  # its batch is the same on every system, so more IPUs shorten the step
    replica_ipus: int
    inference: RunConfig
    row_samples: int = 1


def _bert(size: str, rows: int, cuts: Sequence[int], **fields: Any) -> _Model:
    """Configure masked LM with LAMB, in the layouts of Graphcore's published runs."""
    training = networks.bert(
        size, task="mlm", optimizer="lamb", attention_dropout=0, recompute_layers=True, batch_size=65536,
        micro_batch_size=rows, stages=tuple(f"layer_{cut}" for cut in cuts), memory_proportion=0.15, **fields,
    )  # fmt: skip
    return _Model(training, len(cuts) + 1, networks.bert(size))


MODELS = {
    "bert-base": _bert("base", 16, (0, 4, 8)),
    "bert-large": _bert("large", 4, (3, 10, 17), offload="optimizer"),
    "gin": _Model(
        networks.GIN.replace(batch_size=1024, micro_batch_size=4),
        1,
        networks.GIN.replace(pack_graphs=1, pack_nodes=32, pack_edges=72),
        networks.GIN.need("pack_graphs"),
    ),
}
_CHIPS = "gc2", "gc200", "c600", "bow"
_SYSTEMS = [*((chip, 8) for chip in _CHIPS), *((f"bow-pod{ipus}", ipus) for ipus in (16, 64, 256))]


def _training(name: str) -> list[Row]:
    model, rows = MODELS[name], []
    work = workload(model.training)  # one loss for every system, which is then traced once
    for base, ipus in progress(_SYSTEMS, name):
        system, replicas = ipujax.system(base, ipus=ipus), ipus // model.replica_ipus
        report = work.report(
            system=system,
            offload=work.options["offload"] if system.streaming_bytes else None,
            replicas=replicas,
            micro_batches=work.options["micro_batches"] // replicas,
            partials="float16",
        )
        rows.append(
            {
                "model": name,
                "system": base,
                "ipus": ipus,
                "fits": report.fits,
                "step_ms": 1e3 * report.step_seconds,
                "samples_per_second": work.batch_size * model.row_samples / report.step_seconds,
                "host_percent": 100 * report.seconds["host"] / report.step_seconds,
                "links_percent": 100 * report.seconds["links"] / report.step_seconds,
            }
        )
    return rows


def _latency(name: str) -> list[Row]:
    fn, args = networks.inference(MODELS[name].inference, 1)
    reports = {}
    for chip in _CHIPS:
        step = ipujax.jit(fn, system=ipujax.system(chip, ipus=4), host_argnums=1, partials="float16")
        reports[chip] = step.report(*args)
    return [
        dict(model=name, chip=chip, ipus=len(set(r.stage_ipus)), fits=r.fits, latency_us=1e6 * r.step_seconds)
        for chip, r in reports.items()
    ]


def _plot(figure: Any, rows: list[Row]) -> None:
    axes = figure.subplots()
    for name in dict.fromkeys(row["model"] for row in rows):
        own = [row for row in rows if row["model"] == name and row["system"].startswith("bow")]
        speedups = [own[0]["step_ms"] / row["step_ms"] for row in own]
        axes.loglog([row["ipus"] for row in own], speedups, "o-", label=name)
    counts = sorted({row["ipus"] for row in rows})
    axes.plot(counts, [n / counts[0] for n in counts], "k:", label="linear")
    axes.set_xticks(counts, counts)
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Bows", ylabel=f"speed over {counts[0]} Bows", title="Modeled scaling at a fixed batch")
    axes.legend()


def run(parts: Sequence[str] = ()) -> list[ResultTable]:
    """Model training and latency. The `parts` are names of `MODELS`."""
    names = chosen(parts, MODELS)
    training = [row for name in names for row in _training(name)]
    latency = [row for name in names for row in _latency(name)]
    note = (
        "A step is 65,536 sequences of 128 tokens, or 32,768 molecules. Where a model does not fit, the time "
        "is what it would be with enough memory."
    )
    return [
        ResultTable("models-training", "Modeled float16 training steps", training, note, _plot),
        ResultTable("models-latency", "Modeled latency of one input from the host", latency),
    ]
