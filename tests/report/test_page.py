"""The page and the printed summary, as far as they can be checked without a browser."""

import base64
import functools
import gzip
import json
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest
from plotly.offline import get_plotlyjs
from report import samples

import ipujax
from ipujax.report import findings, page, text
from ipujax.report.timeline import PICOSECONDS, ReportTimeline


class Markup(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.texts[self.tags[-1][1].get("id")] = data

    def unpacked(self, name):
        return gzip.decompress(base64.b64decode(self.texts[name])).decode()


def test_the_page_holds_its_library_and_its_data(tmp_path):
    report = samples.training()
    report.save(tmp_path / "run.html")
    markup = Markup((tmp_path / "run.html").read_text("utf-8"))
    assert markup.unpacked("packed-plotly") == get_plotlyjs()
    (held,) = json.loads(markup.unpacked("packed-data"))["reports"]
    assert held["replica_peak_bytes"] == report.peak_bytes.tolist()
    assert [attrs[key] for _, attrs in markup.tags for key in ("src", "href") if key in attrs] == ["data:,"]
    assert (tmp_path / "run.html").stat().st_size < 2.5e6


def test_names_are_never_part_of_the_markup():
    hostile, ordinary = samples.hostile().to_dict(), samples.placed().to_dict()
    a, b = Markup(page.render([hostile] * 2, [samples.HOSTILE] * 2)), Markup(page.render([ordinary]))
    assert json.loads(a.unpacked("packed-data"))["names"] == [samples.HOSTILE] * 2
    assert a.tags == b.tags and a.texts | {"packed-data": ""} == b.texts | {"packed-data": ""}


def test_a_notebook_gets_the_page_in_a_sandbox():
    ((tag, attrs),) = Markup(samples.placed()._repr_html_()).tags
    assert (tag, attrs["sandbox"]) == ("iframe", "allow-scripts")
    assert attrs["srcdoc"] == page.render([samples.placed().to_dict()])


@pytest.mark.parametrize("kind", [kind for kind in samples.EVERY_KIND if kind != "empty"])
def test_operations_account_for_all_busy_time_and_flops(kind):
    report = samples.EVERY_KIND[kind]()
    operations, ipus = findings.operations(report.to_dict()), len(set(report.stage_ipus))
    busy = (report.step_seconds - report.seconds["idle"]) * ipus
    busy -= (ipus - 1) * report.plan.system.host_call_seconds if report.plan.pipeline else 0
    busy -= (
        sum(stall.stop_ps - stall.start_ps for stall in ReportTimeline(report.to_dict()).stalls) / PICOSECONDS
    )
    assert sum(operation.seconds for operation in operations) == pytest.approx(busy, rel=1e-5)
    assert sum(operation.flops for operation in operations) * report.plan.replicas == pytest.approx(
        report.flops / report.shards
    )


@pytest.mark.parametrize("shards", [1, 2])
def test_a_call_of_the_host_has_the_same_share_in_the_tables_as_in_the_verdict(shards):
    system = ipujax.system("bow-pod8", host_bytes_per_second=1e30, host_round_trip_seconds=1e-30)
    weights = [samples.shape(2048, 2048)] * 4
    step = ipujax.pipeline(
        lambda weights, x: functools.reduce(jax.numpy.matmul, weights, x),
        system=system,
        shards=shards,
        stages=["1", "2", "3"],
        micro_batches=1,
    )
    report = step.report(weights, samples.shape(64, 2048))
    seconds = findings.seconds_by_line(report.to_dict()).values()
    assert max(seconds) == pytest.approx(system.host_call_seconds, rel=1e-4)
    assert max(seconds) / sum(seconds) == pytest.approx(
        report.seconds["host"] / report.step_seconds, rel=0.01
    )


def test_an_operation_has_its_module_line_and_calls():
    operations = findings.operations(samples.inference().to_dict())
    (found,) = (o for o in operations if (o.name, o.scope) == ("dot_general", "layer_1"))
    assert found.source.startswith("samples.py:")
    assert (found.calls, found.flops) == (4, 2 * 32 * 128 * 256)


@pytest.mark.parametrize("kind", samples.EVERY_KIND)
def test_the_summary_fits_a_screen_and_leads_with_the_verdict(kind):
    report = samples.EVERY_KIND[kind]()
    lines = str(report).splitlines()
    assert lines[0].startswith("DOES NOT FIT on " if kind == "too large" else "Fits on ")
    assert len(lines) <= 28 and max(map(len, lines)) <= 120 and "Modeled step" in lines[2]


def test_the_summary_spells_out_the_batch_and_the_remedy():
    assert "micro-batch 16 x 6 micro-batches x 2 replicas = 192" in str(samples.training(replicas=2))
    assert "micro-batch 16 x 1 micro-batch x 1 replica = 16" in str(samples.training(1))
    assert "with enough memory" in str(samples.too_large()) and "Try: " in str(samples.too_large())


def test_of_many_stages_the_summary_keeps_the_slowest_and_the_fullest(monkeypatch):
    report = samples.inference()
    monkeypatch.setattr(text, "_LISTED_STAGES", 1)
    lines = str(report).splitlines()
    (row,) = (line for line in lines if line.endswith("#"))
    assert row.split()[:2] == ["1", "1"] and "and 2 more" in lines[lines.index(row) + 1]


@pytest.mark.parametrize("wrapping", ["plain", "nested", "scanned"])
def test_recomputation_does_not_double_a_path(wrapping):
    layer = jax.checkpoint(jax.named_scope("inner")(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w)))
    block = jax.named_scope("twice")(jax.named_scope("twice")(layer))  # the user's own repeat stays

    def scanned(w, x):
        return jax.lax.scan(lambda x, _: (block(w, x), None), x, length=2)[0]

    model = {"plain": block, "nested": jax.checkpoint(lambda w, x: block(w, x)), "scanned": scanned}[wrapping]
    gradient = jax.grad(jax.named_scope("model")(lambda w, x: model(w, x).sum()))
    report = ipujax.jit(gradient, system=samples.chips()).report(samples.shape(8, 8), samples.shape(4, 8))
    products = (o for o in findings.operations(report.to_dict()) if "dot_general" in o.name)
    assert {operation.scope for operation in products} == {"model/twice/twice/inner"}


def test_the_summary_names_an_ipu_whose_stages_together_are_the_slowest():
    data = samples.inference().to_dict()
    seconds = data["supersteps"]["seconds"]
    for column in seconds.values():
        column[:] = [0.0] * len(column)
    for section, spent in zip(data["sections"], (2e-3, 3e-3, 2e-3)):
        seconds["compute"][section["start"]] = spent
    assert "stage 1 on IPU 1, 3 ms a micro-batch; but the stages of IPU 0 take 4 ms together" in text.summary(
        data
    )


@pytest.mark.parametrize("sample", [*samples.EVERY_KIND.values(), samples.host_bound])
def test_the_causes_of_the_hosts_time_add_up(sample):
    data = sample().to_dict()
    assert sum(data["host_seconds"].values()) == pytest.approx(data["seconds"]["host"])


@pytest.mark.parametrize("model", ["gpt2", "llama-7b", "modernbert-base"])
def test_every_family_groups_its_feed_forward(model):
    scopes = {each.scope for each in findings.operations(samples.transformer(model).to_dict())}
    inner = [scope for scope in scopes if scope.endswith(("/expand", "/gate", "/contract"))]
    assert inner and all("/feed_forward/" in scope for scope in inner)


def test_names_cannot_act_on_a_terminal():
    printed = str(samples.hostile())
    assert "\x1b" not in printed and r"\x1b[2J é" in printed
