"""The page of exponents, and names that must stay text."""

import shutil

import jax
import numpy as np
import optax
import pytest

import ipujax

NAME = "<img src=x onerror=alert(1)>&$headline\x1b[2J"


@pytest.fixture(scope="module")
def found():
    def loss(w, x):
        with jax.named_scope("calm"):
            x = x @ w
        with jax.named_scope(NAME):
            return 1e-9 * (x * 1000).astype("float32").sum()

    w = np.eye(4, dtype=np.float16)
    step = ipujax.train_step(loss, optax.sgd(1), overflow="saturate")
    return step.numerics(w, step.init(w), np.float16([[1, 2, 100, 200]]))


def test_text_cannot_act_on_a_terminal(found):
    assert "\x1b" not in str(found) + repr(found) and "onerror" in str(found)


def test_only_a_page_can_be_saved(found, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.html"):
        found.save(tmp_path / "numerics.json")


@pytest.mark.browser
def test_the_page_draws_each_tensor_against_the_range(found, tmp_path):
    from playwright.sync_api import sync_playwright

    path = tmp_path / "numerics.html"
    found.save(path)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        faults = []
        tab.on("console", lambda message: faults.append(message.text))
        tab.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        tab.goto(path.as_uri())
        assert tab.locator("h2").all_inner_texts() == ["Forward pass", "Backward pass", "Update"]
        assert tab.locator("#forward summary b").all_text_contents() == ["calm", NAME]
        assert tab.locator("img, script").count() == 0 and NAME in tab.text_content("h1")

        def edges(row, kind):
            boxes = [rect.bounding_box() for rect in row.locator(f"rect.{kind}").all()]
            return min(box["x"] for box in boxes), max(box["x"] + box["width"] for box in boxes)

        first = tab.locator("tr.first")
        assert first.is_visible() and first.locator("rect.over").count() == 2
        assert edges(first, "within")[1] < edges(first, "normal")[1] <= edges(first, "over")[0] + 1
        lost = tab.locator("#backward tr:has(rect.under)").first
        assert not lost.is_visible()
        tab.locator("#backward details:has(rect.under) summary").first.click()
        assert edges(lost, "under")[1] < edges(lost, "subnormal")[0]
        assert not faults
