"""The page in Chromium, driven by mouse and keyboard. Any request or console error fails a test."""

import collections
import contextlib
import functools
import re
import shlex
import shutil
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from report import samples

import ipujax
from ipujax.analysis.sweeps.results import Outcome, Sweep, row_of
from ipujax.cli import main
from ipujax.report import files, page
from ipujax.report.units import duration, size
from ipujax.timing import seconds_by_kind

pytestmark = pytest.mark.browser

# Where a point of a chart's data is in the window.
POINT = """(chart, [x, y]) => {
    chart.scrollIntoView({block: "center"});
    const box = chart.querySelector(".nsewdrag").getBoundingClientRect();
    const along = ([from, to], value) => (value - from) / (to - from);
    return [box.left + box.width * along(chart.layout.xaxis.range, x),
            box.bottom - box.height * along(chart.layout.yaxis.range, y)];
}"""

# The numbers whose digits are on more than one line.
BROKEN_NUMBERS = r"""() => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const broken = [];
    while (texts.nextNode()) {
        for (const match of texts.currentNode.data.matchAll(/\d[\d,.]*\d/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, match.index);
            range.setEnd(texts.currentNode, match.index + match[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(match[0]);
        }
    }
    return broken;
}"""

PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}

# The cells that a table hides beyond its right edge.
OFF_SCREEN = """cells => cells.filter(cell =>
    cell.getBoundingClientRect().right > cell.closest(".scroll").getBoundingClientRect().right + 1
).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    @contextlib.contextmanager
    def visit(markup, **options):
        path = tmp_path_factory.mktemp("page") / "run.html"
        path.write_text(markup, encoding="utf-8")
        tab, faults = (
            browser.new_page(**{"viewport": {"width": 1280, "height": 900}, "offline": True} | options),
            [],
        )
        tab.on(
            "console", lambda message: message.type in ("error", "warning") and faults.append(message.text)
        )
        tab.on("pageerror", lambda error: faults.append(error.stack))
        local = path.as_uri(), "data:", "blob:"
        tab.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        tab.goto(path.as_uri())
        try:
            tab.frames[-1].wait_for_selector("body[data-ready]")
            yield tab
        finally:
            tab.close()
            assert not faults

    return visit


@pytest.fixture(scope="module")
def tab(visit):
    with visit(page.render([samples.training().to_dict()])) as tab:
        yield tab


@pytest.fixture(scope="module")
def layered(visit):
    with visit(page.render([samples.recomputed().to_dict()])) as tab:
        yield tab


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def point_at(tab, chart, x, y):
    """Plotly clicks on what it last hovered over, so wait for its label."""
    tab.mouse.move(0, 0)
    expect(tab.locator(f"{chart} .hovertext")).to_have_count(0)
    tab.mouse.move(*tab.locator(chart).first.evaluate(POINT, [x, y]))
    expect(tab.locator(f"{chart} .hovertext")).to_have_count(1)


def click_at(tab, chart, x, y):
    point_at(tab, chart, x, y)
    tab.mouse.down()
    tab.mouse.up()


def swipe_over(tab, chart):
    """Swipe up from the middle of a chart, and fail unless the page scrolls."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    before, box = tab.evaluate("scrollY"), chart.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    session = tab.context.new_cdp_session(tab)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": x, "y": y}]})
    for moved in 30, 60, 90:
        points = [{"x": x, "y": y - moved}]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": points})
    tab.wait_for_function("before => scrollY > before + 40", arg=before)
    session.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})  # with no fling


def read(tab, chart, expression):
    return tab.locator(chart).first.evaluate(f"chart => {expression}")


def bar(tab, chart, kind):
    """The middle of the widest bar of a kind."""
    trace = read(tab, chart, f"chart.data.find(trace => trace.name == '{kind}')")
    i = trace["width"].index(max(trace["width"]))
    return trace["x"][i], trace["base"][i] + trace["y"][i] / 2


def column(tab, title):
    titles = tab.locator(".listing th").all_text_contents()
    return tab.locator(f".listing td:nth-child({titles.index(title) + 1})").all_text_contents()


def drawn_seconds(tab, chart, kind):
    """The total length of the bars of a kind, in the busiest lane."""
    trace = read(tab, chart, f"chart.data.find(trace => trace.name == '{kind}')")
    lanes = collections.defaultdict(float)
    for width, base, height in zip(trace["width"], trace["base"], trace["y"]):
        lanes[round(base + height / 2)] += width * height / 0.84
    return max(lanes.values()) * unit_seconds(tab, chart)


def unit_seconds(tab, chart):
    return {" s": 1, " ms": 1e-3, " µs": 1e-6}[read(tab, chart, "chart.layout.xaxis.ticksuffix")]


def view_seconds(tab):
    return [
        x * unit_seconds(tab, ".supersteps") for x in read(tab, ".supersteps", "chart.layout.xaxis.range")
    ]


def detail(tab, label, report):
    """A line of the verdict, which the printed summary must have too."""
    value = tab.locator(f"dt:text-is({label!r}) + dd").inner_text()
    assert f"{label:<18} {value}\n" in str(report)
    return value


def busy_share(report, is_counted):
    """From the plan, and not from the report's tables."""
    spent = {True: 0.0, False: 0.0}
    for section in report.plan.sections:
        for step, trips in section.program.walk():
            seconds = seconds_by_kind(section.work([step]), report.plan.system).sum()
            path = step.nodes[-1].scope.path if step.nodes else ""
            spent[is_counted(section.name, path)] += seconds * trips * section.runs * len(step.placement)
    spent[False] -= (len(set(report.stage_ipus)) - 1) * report.plan.system.host_call_seconds  # it counts once
    return f"{spent[True] / sum(spent.values()):.1%}"


def tree(tab):
    rows = (row.split("\t") for row in tab.locator(".modules tbody tr").all_inner_texts())
    return {row[0].strip(): row[-1].strip() for row in rows}


def test_the_verdict_comes_first(tab):
    report, first = samples.training(), tab.locator("section").first.inner_text()
    assert first.startswith("Fits on bow")
    assert f"{report.samples_per_second:,.0f} samples/s" in first and size(report.peak_bytes.max()) in first
    assert f"Bound by {max(report.seconds, key=report.seconds.get)}" in " ".join(first.split())
    assert tab.locator(".advice li").all_inner_texts() == report.to_dict()["advice"]


@pytest.mark.parametrize(("ipu", "tile"), [(0, 47), (1, 5)])
def test_clicking_a_tile_lists_what_the_planner_put_there(tab, ipu, tile):
    memory, cells = samples.training().plan.memory, read(tab, ".heat", "chart.data[0].customdata")
    ((x, y),) = (
        (x, y) for y, row in enumerate(cells) for x, c in enumerate(row) if c and c[:2] == [ipu, tile]
    )
    click_at(tab, ".heat", x, y)
    peak = memory.peak_bytes[ipu, tile]
    expect(tab.locator(".held h3")).to_have_text(f"IPU {ipu}, tile {tile} holds {peak:,} bytes at its peak")
    listed = tab.locator(".held td:nth-child(2)").all_inner_texts()
    assert set(listed) == {buffer.name for buffer in memory.at_peak(ipu, tile)}
    assert [kib * 1024 for kib in read(tab, ".tiles", "chart.data.at(-1).y")] == memory.peak_bytes[
        ipu
    ].tolist()
    drawn = dict(zip(*read(tab, ".live", "[chart.data.at(-1).x, chart.data.at(-1).y]")))
    end = sum(section.program.length for section in samples.training().plan.sections)
    for step in range(end + 1):
        assert drawn[max(x for x in drawn if x <= step)] * 1024 == live_bytes(memory, ipu, tile, step)


def live_bytes(memory, ipu, tile, step):
    live = (b for b in memory.buffers if b.start <= step < b.stop and b.is_on(ipu, tile, memory.tiles))
    return sum(buffer.tile_bytes for buffer in live)


def test_a_tile_and_a_superstep_can_be_chosen_in_other_ways(tab):
    title = tab.locator(".held h3")
    tab.get_by_label("IPU", exact=True).select_option("IPU 0")
    tab.get_by_label("tile").fill("999")
    tab.keyboard.press("Enter")
    expect(title).to_contain_text("IPU 0, tile 47 ")
    click_at(tab, ".tiles", 20, 1)
    expect(title).to_contain_text("IPU 0, tile 20 ")
    click_at(tab, ".live", 0.2, 1)
    live = live_bytes(samples.training().plan.memory, 0, 20, 0)
    expect(title).to_have_text(f"IPU 0, tile 20 holds {live:,} bytes at superstep 0")
    tab.get_by_role("button", name="Fullest").click()
    expect(title).to_contain_text(f"{samples.training().peak_bytes.max():,} bytes at its peak")


def test_the_schedule_shows_the_bubble_and_opens_a_section(tab):
    bubble_seconds = samples.training().to_dict()["pipeline"]["bubble_seconds"]
    assert drawn_seconds(tab, ".schedule", "bubble") == pytest.approx(bubble_seconds, rel=1e-3)
    assert read(tab, ".schedule", "chart.layout.xaxis.range[1]") == pytest.approx(
        samples.training().step_seconds * 1e6, rel=1e-4
    )
    click_at(tab, ".schedule", *bar(tab, ".schedule", "update"))
    expect(tab.get_by_label("Section").locator("option:checked")).to_contain_text("update")
    expect(tab.locator(".schedule + .chosen")).to_contain_text("update")
    assert read(tab, ".supersteps", "chart.layout.yaxis.ticktext") == ["IPU 0 ", "IPU 1 "]


def test_the_timeline_zooms(tab):
    def view():
        return read(tab, ".supersteps", "chart.layout.xaxis.range")

    _, end = view()
    start, stop = (tab.locator(".supersteps").evaluate(POINT, [end * share, 0]) for share in (0.25, 0.5))
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*stop, steps=3)
    tab.mouse.up()
    tab.wait_for_selector(".supersteps .zoombox", state="detached")
    assert view() == pytest.approx([end / 4, end / 2], rel=0.02)
    assert all(end / 4.1 < x < end / 1.9 for x in read(tab, ".supersteps", "chart.data.flatMap(t => t.x)"))
    tab.get_by_label("Zoom in").last.click()
    assert view()[1] - view()[0] == pytest.approx(end / 12, rel=0.03)
    tab.clock.set_fixed_time(0)  # or a busy machine would make two single clicks of it
    tab.mouse.dblclick(*tab.locator(".supersteps").evaluate(POINT, [sum(view()) / 2, 0]))
    expect(tab.locator(".supersteps g.xtick").first).to_have_text("0 µs")
    tab.clock.set_system_time(time.time())
    assert view() == pytest.approx([0, end])


def test_the_table_sorts_searches_and_groups(tab):
    tab.get_by_role("button", name="Calls").click()
    calls = list(map(int, column(tab, "Calls")))
    assert calls == sorted(calls, reverse=True) and calls[0] > calls[-1]
    tab.get_by_role("button", name="Calls").click()
    assert list(map(int, column(tab, "Calls"))) == sorted(calls)
    tab.get_by_label("Search").fill("DOT_gen samples.py")
    tab.locator(".listing").get_by_role("button", name="Module").click()
    assert column(tab, "Module") == ["layer_0", "layer_1", "layer_2"]
    assert column(tab, "Calls") == ["12", "18", "18"]  # the input needs no gradient
    tab.get_by_label("Grouping").select_option("By operation")
    assert (column(tab, "Operation"), column(tab, "Calls")) == (["dot_general"], ["48"])
    tab.get_by_label("Search").fill("(.*")
    expect(tab.locator(".count")).to_have_text("No operation matches.")


def test_a_search_and_a_stage_have_their_share(layered):
    report, count = samples.recomputed(), layered.locator(".count")
    layered.get_by_label("Search").fill("attention")
    expect(count).to_contain_text(f" {busy_share(report, lambda _, path: 'attention' in path)} of the busy")
    layered.get_by_label("Stage").select_option("stage 0")
    share = busy_share(report, lambda name, path: name.startswith("stage 0") and "attention" in path)
    expect(count).to_contain_text(f" {share} of the busy")
    assert set(column(layered, "Module")) == {"model/layer_0/attention"} and tree(layered)["model"] == share
    layered.get_by_label("Search").fill("")
    layered.get_by_label("Stage").select_option("All stages")
    expect(count).to_contain_text(" 100.0% of the busy")


def test_the_tree_merges_layers_and_sums_their_parts(layered):
    report, shares = samples.recomputed(), tree(layered)
    for label, word in ("model", "model"), ("layer_* × 3", "layer_"), ("attention", "attention"):
        assert shares[label] == busy_share(report, lambda _, path, word=word: word in path)
    assert shares["(update)"] == busy_share(report, lambda name, _: name == "update")
    layered.get_by_role("button", name="layer_*").press("Enter")
    assert "attention" not in tree(layered)
    layered.keyboard.press("Enter")
    assert tree(layered) == shares
    layered.get_by_label("Merge").uncheck()
    assert tree(layered)["layer_1"] == busy_share(report, lambda _, path: "layer_1" in path)
    layered.get_by_label("Merge").check()


def test_every_module_has_a_name_and_has_it_once(layered):
    layered.get_by_label("Grouping").select_option("By module")
    names = column(layered, "Module")
    assert "model/layer_2/mlp" in names and all(name and name.count("model") <= 1 for name in names)


def test_the_slowest_stage_is_named(layered):
    report = samples.recomputed()
    seconds = seconds_by_kind(report.plan.tasks[1].counts, report.plan.system).sum()
    said = detail(layered, "Slowest stage", report)
    assert said.startswith(f"stage 1 on IPU 1, {duration(seconds)} a micro-batch")


def test_supersteps_are_reached_by_keyboard(layered):
    layered.locator(".schedule").focus()
    for key in "ArrowRight", "ArrowDown", "End", "Enter", "Tab":
        layered.keyboard.press(key)
    assert layered.evaluate("document.activeElement.ariaLabel") == "Section"
    while layered.evaluate("document.activeElement.tagName") in ("SELECT", "BUTTON"):
        layered.keyboard.press("Tab")
    chosen = layered.locator(".schedule + .chosen").inner_text()
    number = layered.get_by_label("Section").evaluate("picker => picker.selectedIndex")
    section = samples.recomputed().to_dict()["sections"][number]
    assert chosen.startswith(f"IPU 1 · {section['name']} · ")
    layered.get_by_label("Section").select_option(index=0)
    status, reached = layered.locator(".supersteps + .chosen"), []
    for key in "Home", "ArrowRight", "PageDown", "PageDown", "End":
        layered.keyboard.press(key)
        reached.append(int(re.search(r"superstep (\d+)", status.inner_text())[1]))
    last = samples.recomputed().plan.sections[0].program.length - 1
    assert reached == sorted(reached) and reached[0] < reached[-2] < reached[-1] == last
    layered.get_by_role("spinbutton", name="superstep").fill("1")
    layered.keyboard.press("Enter")
    expect(layered.locator(".held h3")).to_contain_text("at superstep 1")


def test_labels_follow_a_switch_to_dark_mode_and_back(layered):
    label, axis = (
        layered.locator(".heat .annotation-text").first,
        layered.locator(".schedule .ytick text").first,
    )
    for scheme in "dark", "light":
        before = layered.evaluate("getComputedStyle(document.body).color")
        layered.emulate_media(color_scheme=scheme)
        ink, soft = layered.evaluate(
            "['body', '.hint'].map(s => getComputedStyle(document.querySelector(s)).color)"
        )
        assert ink != before
        expect(label).to_have_css("fill", ink)
        expect(axis).to_have_css("fill", soft)


@pytest.mark.parametrize(("is_pipelined", "chart"), [(True, ".schedule"), (False, ".supersteps")])
def test_the_timeline_of_a_host_bound_step_is_as_long_as_the_verdict_says(visit, is_pipelined, chart):
    report = samples.host_bound(is_pipelined)
    with visit(page.render([report.to_dict()])) as tab:
        end = read(tab, chart, "chart.layout.xaxis.range[1]") * unit_seconds(tab, chart)
        assert end == pytest.approx(report.step_seconds, rel=1e-4)
        waiting = drawn_seconds(tab, chart, "waiting for the host")
        said = re.match(r"waiting for it to keep up ([\d.]+) ms", detail(tab, "Host's time", report))
        assert end / 2 < waiting == pytest.approx(float(said[1]) / 1e3, rel=0.01)


def test_one_micro_batch_is_shaded_only_as_far_as_it_has_a_bubble(visit):
    report = samples.training(1)
    with visit(page.render([report.to_dict()])) as tab:
        share = drawn_seconds(tab, ".schedule", "bubble") / report.step_seconds
        assert f"bubble {share:.1%};" in detail(tab, "Pipeline", report)
    assert "bubble under 0.1%;" in str(samples.training(10**6))


def test_an_overflow_says_what_overflows_and_by_how_much(visit):
    tiles, streamed = samples.too_large(), samples.streamed_too_much()
    with visit(page.render([tiles.to_dict(), streamed.to_dict()], ["a.json", "b.json"])) as tab:
        excess = tiles.peak_bytes - tiles.plan.system.tile_bytes
        said = detail(tab, "Over capacity", tiles)
        assert said.startswith(f"{(excess > 0).sum()} of 48 tiles, by up to {size(excess.max())} a tile")
        a, b = tab.locator(".figures").all_inner_texts()
        too_much = f"{size(streamed.plan.machine_streaming_bytes - 2**16)} too much"
        assert f"{size(excess.max())} too much" in a and too_much in b and "% full" not in a + b
        assert detail(tab, "Streaming Memory", streamed).endswith(too_much)
        expect(tab.locator("h1").last).to_contain_text("Streaming Memory overflows")


def test_a_comparison_gives_the_faster_one_scale_and_the_settings_even_on_a_phone(visit, tmp_path, capsys):
    a, b, both = (str(tmp_path / name) for name in ("a.json", "b.json", "both.html"))
    small = "estimate bert --layers 1 --batch-size 8 --micro-batches 2"
    main([*shlex.split(f"{small} --precision float32 --optimizer adamw --sequence-length 128"), "--save", a])
    main([*shlex.split(f"{small} --precision float16 --optimizer sgd --sequence-length 32"), "--save", b])
    assert main(["compare", a, b, "--save", both]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    factor = files.read(b)["samples_per_second"] / files.read(a)["samples_per_second"]
    with visit(Path(both).read_text("utf-8"), viewport={"width": 390, "height": 800}) as tab:
        shown = " ".join(tab.locator("#comparison").inner_text().split())
        faster = f"B is faster, by samples/s: {factor:.2f} times as fast"
        for said in faster, "precision float32 float16", "optimizer adamw sgd", "sequence_length 128 32":
            assert said in shown and said in printed
        tab.get_by_label("Zoom in").last.click()
        axes = {".phases": "x", ".tiles": "y", ".live": "y", ".schedule": "x", ".supersteps": "x"}
        for chart, axis in axes.items():
            left, right = tab.locator(chart).evaluate_all(f"cs => cs.map(c => c.layout.{axis}axis.range)")
            assert left == right, chart
        assert tab.evaluate(BROKEN_NUMBERS) == []
        assert tab.evaluate("document.documentElement.scrollWidth") == 390


def test_the_stages_are_those_of_the_printed_table(tab):
    printed = [line.replace("#", "").split() for line in str(samples.training()).splitlines() if "#" in line]
    shown = [row.replace("µ", "u").split() for row in tab.locator(".stages tbody tr").all_inner_texts()]
    assert shown == printed and len(shown) == 3


def test_a_tile_has_its_totals_by_category(tab):
    tab.get_by_label("IPU", exact=True).select_option("IPU 1")
    tab.get_by_label("tile").fill("3")
    tab.keyboard.press("Enter")
    totals = collections.Counter()
    for buffer in samples.training().plan.memory.at_peak(1, 3):
        totals[buffer.category] += buffer.tile_bytes
    expect(tab.locator(".held h3")).to_contain_text("IPU 1, tile 3 ")
    shown = [" ".join(text.split()) for text in tab.locator(".held .legend > span").all_inner_texts()]
    assert sorted(shown) == sorted(f"{category} {size(total)}" for category, total in totals.items())


def test_a_doubt_has_its_cause_and_phases_have_their_table(visit):
    doubtful, phased = samples.doubtful(), samples.sharded()
    with visit(page.render([doubtful.to_dict(), phased.to_dict()], ["a.json", "b.json"])) as tab:
        capacity, memory = doubtful.plan.system.tile_bytes, doubtful.plan.memory
        free, error = capacity - memory.peak_bytes.max(), capacity / 10 + memory.peak_temporary_bytes[0] / 4
        assert detail(tab, "Why doubtful", doubtful) == (
            f"IPU 0 has {size(free)} free on a tile, but the estimate may be {size(error)} too low"
        )
        rows = [
            row.replace("µ", "u").split("\t") for row in tab.locator(".stages tbody tr").all_inner_texts()
        ]
        assert len(rows) == 3 and all(f"{spent}  {part}\n" in str(phased) for part, spent in rows)


def test_ties_and_the_cause_of_the_hosts_time_are_named(visit):
    calling = samples.even(host_bytes_per_second=1e13, link_bytes_per_second=1e7)
    copying = samples.even(host_call_seconds=1e-6, host_bytes_per_second=1e7)
    with visit(page.render([calling.to_dict(), copying.to_dict()], ["a.json", "b.json"])) as tab:
        ties, causes = (
            tab.locator(f"dt:text-is({label!r}) + dd").all_inner_texts()
            for label in ("Slowest stage", "Host's time")
        )
        assert ties[0].startswith("stages 0 to 2 tie, at ") and ties[1].startswith("stages 0 and 3 tie, at ")
        assert f"its call {duration(calling.plan.system.host_call_seconds)}" in causes[0]
        assert causes[1] == f"its copies {duration(copying.seconds['host'] - 1e-6)}, its call 1 us"
        assert "mostly its copies" in tab.locator(".figures").last.inner_text()


def test_a_comparison_tells_long_lists_of_stages_apart(visit):
    reports = (samples.even(14, (1, 2, 3, 4, 5, cut, 8, 9, 10, 11)) for cut in (6, 7))
    with visit(page.render([report.to_dict() for report in reports], ["a.json", "b.json"])) as tab:
        cells = tab.locator("#comparison tr:has(td:text-is('stages')) td").all_inner_texts()
        assert cells[1:3] == ["... 5 6 8 9 ... (10)", "... 5 7 8 9 ... (10)"]


def test_a_comparison_keeps_a_line_whole_however_it_is_fused(visit):
    def scaled(x, is_shifted):
        return jnp.tanh(x + 1 if is_shifted else x) * 2

    reports = [
        ipujax.jit(functools.partial(scaled, is_shifted=flag), system=samples.chips()).report(
            samples.shape(512, 512)
        )
        for flag in (False, True)
    ]
    line = f"test_browser.py:{scaled.__code__.co_firstlineno + 1}"
    with visit(page.render([report.to_dict() for report in reports], ["a.json", "b.json"])) as tab:
        (row,) = tab.locator("#comparison tr", has_text=line).all_inner_texts()
        assert row.split("\t")[1:3] == [duration(report.step_seconds) for report in reports]
        for grouping in None, "By source line":
            if grouping:
                tab.get_by_label("Grouping").select_option(grouping)
            assert column(tab, "Source") == [line]
            assert column(tab, "Calls in A") == column(tab, "Calls in B") == ["1"]


def test_a_transformers_feed_forward_has_a_row(visit):
    report = samples.transformer()
    with visit(page.render([report.to_dict()])) as tab:
        tab.get_by_label("Search").fill("layer_")
        shares = tree(tab)
        assert shares["feed_forward"] == busy_share(report, lambda _, path: "/feed_forward" in path)
        assert "attention" in shares and "expand" in shares


@pytest.fixture(scope="module")
def phone(visit):
    reports = samples.transformer(), samples.training()
    markup = page.render([report.to_dict() for report in reports], ["a.json", "b.json"])
    with visit(markup, **PHONE) as tab:
        yield tab


@pytest.mark.parametrize("chart", [".heat", ".tiles", ".live", ".schedule", ".supersteps"])
def test_a_swipe_over_a_chart_scrolls_the_page(phone, chart):
    swipe_over(phone, phone.locator(chart).first)


def test_a_tap_chooses_a_tile_and_a_bar(phone):
    phone.touchscreen.tap(*phone.locator(".tiles").first.evaluate(POINT, [700, 1]))
    expect(phone.locator(".held h3").first).to_contain_text(re.compile(r"tile (69|70)\d "))
    phone.touchscreen.tap(*phone.locator(".schedule").first.evaluate(POINT, bar(phone, ".schedule", "host")))
    expect(phone.locator(".schedule + .chosen").first).to_contain_text("IPU 0 · host's call")


@pytest.mark.parametrize("width", [800, 320, 390])
def test_every_time_is_on_a_phones_screen(phone, width):
    phone.set_viewport_size({"width": width, "height": 800})
    cells = phone.locator(":is(#comparison, .stages, #operations) .number")
    assert cells.count() > 100 and cells.evaluate_all(OFF_SCREEN) == []


def test_a_link_in_the_header_moves_the_focus(tab):
    tab.locator("nav").get_by_role("button", name="Operations").press("Enter")
    tab.keyboard.press("Tab")
    expect(tab.get_by_label("Search")).to_be_focused()


@pytest.mark.parametrize("key", ["Home", "End"])
def test_zooming_keeps_the_chosen_bar(layered, key):
    layered.get_by_label("Show all").last.click()
    layered.locator(".supersteps").press(key)
    chosen, (_, end) = layered.locator(".supersteps + .chosen").inner_text(), view_seconds(layered)
    layered.get_by_label("Zoom in").last.press("Enter")
    layered.keyboard.press("Enter")
    layered.locator(".supersteps").press("+")
    start, stop = view_seconds(layered)
    outline = read(layered, ".supersteps", "chart.layout.shapes.at(-1)")
    unit = unit_seconds(layered, ".supersteps")
    assert stop - start == pytest.approx(end / 27)
    assert outline["x0"] * unit < stop and start < outline["x1"] * unit
    assert layered.locator(".supersteps + .chosen").inner_text() == chosen


def test_the_fullest_tiles_stand_out_most_in_either_scheme(layered):
    def brightness(color):
        return np.dot(list(bytes.fromhex(color[1:])), [0.3, 0.6, 0.1])

    for scheme in "dark", "light":
        layered.emulate_media(color_scheme=scheme)
        card, ink = layered.evaluate(
            "['--card', '--ink'].map(name => getComputedStyle(document.body).getPropertyValue(name).trim())"
        )
        layered.wait_for_function(
            "ink => document.querySelector('.heat').layout.annotations[0].font.color == ink", arg=ink
        )
        scale = read(layered, ".heat", "chart.data[0].colorscale")
        contrasts = [abs(brightness(color) - brightness(card)) for _, color in scale]
        assert contrasts == sorted(contrasts) and contrasts[0] < 30 < 150 < contrasts[-1]


def test_a_report_of_the_first_release_is_drawn(visit):
    data = files.read(Path(__file__).parents[1] / "released/0.1.0/report.json")
    with visit(page.render([data, data | {"verdict": "doubtful"}], ["a.json", "b.json"])) as tab:
        assert tab.locator("h1").first.inner_text().startswith("Fits")
        assert "free on a tile" in tab.locator("dt:text-is('Why doubtful') + dd").inner_text()
        assert tab.locator(".supersteps .point").count() > 0
        assert not re.search("NaN|undefined|null", tab.locator("main").inner_text())


def test_a_sweep_marks_what_does_not_fit_even_on_a_phone(visit, tmp_path):
    outcomes = (
        Outcome("fits", 1, 1.0, 8.0),
        Outcome("does not fit", 1, 2.0, 4.0),
        Outcome(error=samples.HOSTILE),
    )
    names = samples.HOSTILE, "bow", "gc2"
    rows = [
        row_of({"seed": seed, "system": name}, of) for seed in (0, 1) for name, of in zip(names, outcomes)
    ]
    Sweep(samples.HOSTILE, ["seed", "system"], rows).save(tmp_path / "grid.html")
    with visit((tmp_path / "grid.html").read_text("utf-8"), **PHONE) as tab:
        plot, printable = tab.locator(".js-plotly-plot").first, samples.HOSTILE.replace("\x1b", r"\x1b")
        assert tab.title() == f"Sweep of {printable}" and tab.locator("main :is(a, img)").count() == 0
        assert plot.locator(".xtick").first.text_content() == printable
        assert plot.locator(".legendtext").all_text_contents() == ["seed=0", "seed=1"]
        fits, overflows = plot.locator(".scatterlayer .trace").first.locator(".point").all()
        assert fits.get_attribute("d") != overflows.get_attribute("d")
        assert tab.locator("tr.bad td:nth-child(3)").all_text_contents() == ["does not fit", "failed"] * 2
        assert tab.locator(".number").evaluate_all(OFF_SCREEN) == []
        swipe_over(tab, plot)


def test_hostile_names_stay_text(visit):
    data = samples.hostile().to_dict()
    with visit(page.render([data, samples.training().to_dict()], [samples.HOSTILE, "b.json"])) as tab:
        for part in "h1", ".owner", ".held", "#comparison table >> nth=2", "#operations":
            assert samples.HOSTILE in tab.locator(part).first.text_content()
        point_at(tab, ".supersteps", *bar(tab, ".supersteps", "compute"))
        label = tab.locator(".supersteps .hovertext").text_content()
        assert "<img src=x" in label and "&amp;${x}%{y}" in label
        assert tab.locator("img, a").count() == 0 and tab.title().startswith("</script>")


def test_two_reports_stand_side_by_side(visit):
    reports = samples.too_large(), samples.training(10**6)
    with visit(page.render([r.to_dict() for r in reports], ["a.json", "b.json"]), color_scheme="dark") as tab:
        left, right = (title.bounding_box() for title in tab.locator("h1").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
        assert [text.split(" on ")[0] for text in tab.locator("h1").all_inner_texts()] == [
            "DOES NOT FIT",
            "Fits",
        ]
        capacity = read(tab, ".tiles", "chart.layout.shapes[0].y0")
        assert capacity == 624 < max(read(tab, ".tiles", "chart.data.at(-1).y"))
        tab.get_by_label("Grouping").select_option("By operation, module and line")
        assert "6,000,000" not in column(tab, "Calls in A") and "3,000,000" in column(tab, "Calls in B")
        tab.get_by_label("Show all").nth(1).click()
        labels = read(tab, ".schedule", "chart.data.flatMap(trace => trace.text)")
        assert len(labels) < 100 and any(
            re.fullmatch(r"99\d,\d+ more micro-batches", label) for label in labels
        )


def test_a_notebook_shows_even_an_empty_report_in_a_narrow_frame(visit):
    with visit(samples.empty()._repr_html_(), viewport={"width": 480, "height": 800}) as tab:
        frame = tab.frames[-1]
        assert frame.locator("h1").inner_text().startswith("Fits")
        assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert "NaN" not in frame.locator("main").inner_text()
        frame.get_by_role("button", name="Operations").click()
        assert frame.url == "about:srcdoc" and frame.evaluate("scrollY") > 0
