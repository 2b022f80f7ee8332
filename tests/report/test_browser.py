"""The page in Chromium, driven by mouse and keyboard. Any request or console error fails a test."""

import contextlib
import re
import shutil
import time

import pytest
from report import samples

from ipujax.report import files, page
from ipujax.report.units import size

pytestmark = pytest.mark.browser

# Where a point of a chart's data is in the window.
POINT = """(chart, [x, y]) => {
    chart.scrollIntoView({block: "center"});
    const box = chart.querySelector(".nsewdrag").getBoundingClientRect();
    const along = ([from, to], value) => (value - from) / (to - from);
    return [box.left + box.width * along(chart.layout.xaxis.range, x),
            box.bottom - box.height * along(chart.layout.yaxis.range, y)];
}"""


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
        files.write(path, markup)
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


def read(tab, chart, expression):
    return tab.locator(chart).first.evaluate(f"chart => {expression}")


def bar(tab, chart, kind):
    """The middle of the widest bar of a kind."""
    trace = read(tab, chart, f"chart.data.find(trace => trace.name == '{kind}')")
    i = trace["width"].index(max(trace["width"]))
    return trace["x"][i], trace["base"][i] + trace["y"][i] / 2


def column(tab, title):
    titles = tab.locator("#operations th").all_text_contents()
    return tab.locator(f"#operations td:nth-child({titles.index(title) + 1})").all_text_contents()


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
    for step, live in memory.live_bytes(ipu):
        assert step > end or drawn[max(x for x in drawn if x <= step)] * 1024 == live[tile]


def test_a_tile_and_a_superstep_can_be_chosen_in_other_ways(tab):
    title = tab.locator(".held h3")
    tab.get_by_label("IPU", exact=True).select_option("IPU 0")
    tab.get_by_label("tile").fill("999")
    tab.keyboard.press("Enter")
    expect(title).to_contain_text("IPU 0, tile 47 ")
    click_at(tab, ".tiles", 20, 1)
    expect(title).to_contain_text("IPU 0, tile 20 ")
    click_at(tab, ".live", 0.2, 1)
    live = next(samples.training().plan.memory.live_bytes(0))[1][20]
    expect(title).to_have_text(f"IPU 0, tile 20 holds {live:,} bytes at superstep 0")
    tab.get_by_role("button", name="Fullest").click()
    expect(title).to_contain_text(f"{samples.training().peak_bytes.max():,} bytes at its peak")


def test_the_schedule_shows_the_bubble_and_opens_a_section(tab):
    assert read(tab, ".schedule", "chart.layout.annotations.map(a => a.text)") == [
        "bubble: filling",
        "bubble: draining",
    ]
    assert read(tab, ".schedule", "chart.layout.xaxis.range[1]") == pytest.approx(
        samples.training().step_seconds * 1e6, rel=1e-4
    )
    click_at(tab, ".schedule", *bar(tab, ".schedule", "update"))
    expect(tab.get_by_label("Section").locator("option:checked")).to_contain_text("update")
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
    tab.get_by_role("button", name="Module").click()
    assert column(tab, "Module") == ["layer_0", "layer_1", "layer_2"]
    assert column(tab, "Calls") == ["12", "18", "18"]  # the input needs no gradient
    tab.get_by_label("Grouping").select_option("By operation")
    assert (column(tab, "Operation"), column(tab, "Calls")) == (["dot_general"], ["48"])
    tab.get_by_label("Search").fill("(.*")
    expect(tab.locator(".count")).to_have_text("No operation matches.")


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
        assert "6,000,000" not in column(tab, "Calls in A") and "3,000,000" in column(tab, "Calls in B")
        tab.get_by_label("Show all").nth(1).click()
        labels = read(tab, ".schedule", "chart.data.flatMap(trace => trace.text)")
        assert len(labels) < 100 and any(re.fullmatch(r"99\d,\d+ more pieces", label) for label in labels)


def test_a_notebook_shows_even_an_empty_report_in_a_narrow_frame(visit):
    with visit(samples.empty()._repr_html_(), viewport={"width": 480, "height": 800}) as tab:
        frame = tab.frames[-1]
        assert frame.locator("h1").inner_text().startswith("Fits")
        assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert "NaN" not in frame.locator("main").inner_text()
        frame.get_by_role("button", name="Operations").click()
        assert frame.url == "about:srcdoc" and frame.evaluate("scrollY") > 0
