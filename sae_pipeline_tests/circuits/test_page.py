"""A circuit's page in a real browser."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from sae_pipeline import trace
from sae_pipeline_tests import browser
from testbed import tiny
from testbed.served import served

pytestmark = pytest.mark.slow


def drawn(page, selector):
    return page.evaluate("selector => drawing.cy.nodes(selector).map(node => node.data('text'))", selector)


def click(page, selector):
    """With the mouse, on the first such node in the drawing."""
    place = page.evaluate("selector => drawing.cy.nodes(selector)[0].renderedPosition()", selector)
    page.locator("#drawing").click(position=place)


def test_a_person_reads_regroups_and_renames_and_the_address_keeps_it(built):
    with browser.page() as page:
        page.goto((built.store / "circuits/one/index.html").as_uri())
        page.wait_for_selector("#details h2")
        assert "<b>rivo" in page.inner_text("h1")
        assert 8 <= len(drawn(page, ".box")) <= 14
        groups = len(drawn(page, ".box.feature"))

        click(page, ".box.feature")
        page.wait_for_selector("#details .example mark")
        page.fill("#name", "my <i>group")
        page.locator("#details button.node").first.click(delay=200)
        page.wait_for_selector("#pin")
        assert any("my <i>group" in text for text in drawn(page, ".box"))
        assert all(title in page.inner_text("#details") for title in ("Fires most on", "Inputs", "Outputs"))
        page.select_option("#group", "new")
        page.fill("#name", "my feature")
        page.keyboard.press("Enter")
        boxes = drawn(page, ".box.feature")
        assert len(boxes) >= groups

        page.click("#nodes")
        before = len(drawn(page, ".dot"))
        page.fill("#keep", "0.4")
        assert len(drawn(page, ".dot")) < before
        dots = drawn(page, ".dot")
        page.reload()
        page.wait_for_selector("#pin")
        assert (drawn(page, ".dot"), page.input_value("#name")) == (dots, "my feature")
        page.click("#overview")
        assert drawn(page, ".box.feature") == boxes
        assert (page.errors, page.blocked) == ([], [])


def test_the_keyboard_reaches_selects_and_pins(built):
    with browser.page() as page:
        page.goto((built.store / "circuits/both/index.html").as_uri() + "#pinned=[1,&groups=[5]")
        page.wait_for_selector("#details h2")
        assert "Without the shared features" in page.inner_text("main")
        for key in ("Tab", "Tab", "Enter", "Tab", "Tab", "ArrowDown"):
            page.keyboard.press(key)
        page.wait_for_selector("#details :text('A next token')")
        page.keyboard.press("ArrowDown")
        zoom = page.evaluate("drawing.cy.zoom(1.5).zoom()")
        page.keyboard.press("P")
        page.wait_for_selector("#pin[aria-pressed=true]")
        assert page.evaluate("drawing.cy.zoom()") == zoom
        page.keyboard.press("Enter")
        assert page.evaluate("document.activeElement.id") == "name"
        assert page.errors == []


def test_an_unpruned_graph_is_drawn_whole_and_errors_are_named(built, tmp_path):
    graph = trace(built.store / "saes/clt", " ".join(tiny.prose(3).split()[:16]))
    graph = replace(graph, replacement=0.4)
    with browser.page() as page:
        page.goto(graph.save(tmp_path / "page").as_uri() + "#view=nodes&keep=1")
        page.wait_for_selector("#details h2")
        assert len(drawn(page, ".dot")) == len(graph.nodes) > 300
        assert "Errors carry 60% of this graph" in page.inner_text(".card.warning")
        assert page.errors == []


def test_in_serve_a_prompt_is_traced_and_a_group_is_removed(built):
    built.pipeline()
    with served(built.file) as server, browser.page() as page:
        page.goto(server.address)
        page.select_option("[name=transcoders]", "clt")
        page.fill("[name=prompt]", "kalo mine suta")
        page.keyboard.press("Enter")
        page.wait_for_selector("#prediction")
        click(page, ".box.feature")
        page.click("#ablate")
        page.wait_for_selector("#prediction table")
        removed = page.inner_text("#prediction table")
        page.fill("#scale", "30")
        page.keyboard.press("Enter")
        expect(page.locator("#prediction table")).not_to_have_text(removed, use_inner_text=True, timeout=60_000)
        page.reload()
        page.wait_for_selector("#prediction table")
        page.click("#reset")
        page.wait_for_selector("#prediction table", state="detached")
        assert (page.errors, page.blocked) == ([], [])


def test_a_graph_without_features_says_so(built, tmp_path):
    graph = trace(built.store / "saes/clt", "kalo mine suta")
    with browser.page() as page:
        page.goto(graph.only(~graph.are("feature")).save(tmp_path / "page").as_uri())
        page.wait_for_selector(".card.warning :text('No feature bears'), .card.warning:text('No feature bears')")
        assert page.errors == []
