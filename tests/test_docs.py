"""The manual's examples run, and its generated parts are current."""

import re
import runpy
from pathlib import Path

import jax
import pytest
from jax.extend.core import primitives

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = runpy.run_path(str(ROOT / "docs/primitives.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "porting",
        "pipelines",
        "serving",
        "numerics",
        "operations",
        "extending",
    ],
)
def test_examples_run_and_hold(page):
    code = "".join(blocks(f"docs/{page}.md", "python"))
    assert "assert " in code
    exec(compile(code, f"{page}.md", "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", ["architecture", "numerics", "operations"])
def test_a_page_prints_what_it_shows(page, capsys):
    exec(compile(blocks(f"docs/{page}.md", "python")[0], "example.py", "exec"), {})
    assert capsys.readouterr().out == blocks(f"docs/{page}.md", "text")[0]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


@pytest.mark.slow
def test_the_example_of_sampling_runs():
    (code,) = (block for block in blocks("docs/models.md", "python") if "Adjacency" in block)
    exec(code, {})


def test_the_table_of_primitives_is_current():
    assert (ROOT / "docs/operations.md").read_text("utf-8") == TABLE["page"]()


def test_only_unusual_primitives_of_jax_lack_a_rule():
    known = {
        getattr(module, name).name
        for module in (primitives, jax.lax)
        for name in dir(module)
        if name.endswith("_p")
    }
    factorisations = (
        "cholesky eig eigh hessenberg householder_product lu qr schur svd triangular_solve tridiagonal"
    )
    never_planned = "custom_lin dce_sink get swap"
    unusual = f"{factorisations} {never_planned} fft ragged_all_to_all select_and_scatter tridiagonal_solve"
    assert known.difference(*(names for *_, names in TABLE["FAMILIES"])) <= set(unusual.split())
