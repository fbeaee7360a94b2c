"""The live page in headless Chromium."""

import pytest
from playwright.sync_api import expect

from sae_pipeline import load_sae
from sae_pipeline_tests import browser
from sae_pipeline_tests.reports.test_browser import MARKUP, fits_a_phone_and_has_a_dark_theme

pytestmark = pytest.mark.slow
TEXT = "kalo mine suta"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(server):
    with browser.page() as opened:
        opened.goto(server.address)
        assert "token" not in opened.url
        yield opened
        assert (opened.errors, opened.blocked) == ([], [])


def test_typing_steering_sharing_and_saving(project, server, page, tmp_path):
    probe = load_sae(project.store / "saes/s").attach()
    top = probe.top(TEXT)
    page.get_by_role("link", name="s", exact=True).click()
    page.get_by_label("Text").fill(TEXT)
    expect(page.locator(".tokens button")).to_have_text([each.token for each in top])
    page.locator("#position-2").click()
    expect(page.locator(".firing a")).to_have_text([f"#{each.number}" for each in top[2].features])
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("tbody a").first).to_have_text(f"#{probe.attribute(TEXT, exact=12).ranked[0].number}")

    number = top[2].features[0].number
    page.locator(".firing").first.get_by_role("button", name="Steer", exact=True).click()
    page.get_by_label(f"Amount of #{number}").wait_for()
    page.get_by_label("Strength of all").fill("2")
    amount = float(page.locator(".slider output").nth(1).inner_text())
    plain = probe.generate(TEXT, 40, seed=0)
    probe.steer(number, 2 * amount)
    texts = [TEXT + plain, TEXT + probe.generate(TEXT, 40, seed=0)]
    assert texts[0] != texts[1]
    expect(page.locator(".generated .text")).to_have_text(texts)

    other = page.context.new_page()
    other.goto(f"{server.origin}/reports/s/index.html#live")
    expect(other.get_by_text("Type a concept")).to_be_visible()
    other.goto("about:blank")
    other.goto(page.url)
    expect(other.locator(".generated .text")).to_have_text(texts)
    expect(other.locator("#position-2")).to_have_attribute("aria-pressed", "true")
    expect(other.locator("tbody tr")).to_have_count(page.locator("tbody tr").count())

    with page.expect_download() as download:
        page.get_by_role("button", name="Save as HTML").click()
    download.value.save_as(tmp_path / "view.html")
    requests = []
    other.on("request", lambda request: requests.append(request.url))
    other.goto((tmp_path / "view.html").as_uri())
    expect(other.locator(".generated .text")).to_have_text(texts)
    expect(other.get_by_label("Text")).to_have_value(TEXT)
    assert (other.locator("script").count(), len(requests)) == (0, 1)
    fits_a_phone_and_has_a_dark_theme(page)


def test_a_chat_and_a_name_stay_text(project, server, page):
    page.goto(f"{server.origin}/reports/s/index.html#live")
    page.get_by_label("Kind of input").select_option("chat")
    page.get_by_label("Turn 1", exact=True).fill(MARKUP)
    expect(page.locator(".tokens")).to_contain_text("onerror=alert(1)></script>")
    page.locator(".firing a").first.click()
    page.get_by_label("Your name for it").fill(MARKUP)
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.locator(".name")).to_contain_text(MARKUP.strip())
    assert MARKUP.strip() in page.title()
    assert MARKUP.strip() in (project.root / "s.labels.yaml").read_text()
    page.get_by_role("link", name="Try it on your input").click()
    expect(page.locator(".firing").first).to_contain_text(MARKUP.strip())
    assert page.locator("main img, main script").count() == 0
    page.get_by_label("Turn 1", exact=True).fill("a" * 10_001)
    expect(page.locator(".problem")).to_contain_text("the limit is 10,000")

    page.get_by_role("link", name="Features").click()
    page.get_by_label("Filter").select_option("all")
    page.get_by_role("searchbox").fill("onerror")
    expect(page.locator(".features tbody tr")).to_have_count(1)
    project.build()
    page.get_by_role("searchbox").fill("kalo")
    expect(page.locator("#notice")).to_contain_text("has been rebuilt")


def test_a_dropped_picture_shows_its_patches_and_is_in_the_url(project, server, page):
    path = project.root / "images/red/image000.png"
    top = load_sae(project.store / "saes/v").attach().top(path)
    page.goto(f"{server.origin}/reports/v/index.html#live")
    as_dropped = """bytes => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png"));
        return data;
    }"""
    page.dispatch_event(".drop", "drop", {"dataTransfer": page.evaluate_handle(as_dropped, list(path.read_bytes()))})
    page.get_by_label("Patch 6").click()
    for _ in range(2):
        expect(page.locator(".firing a")).to_have_text([f"#{each.number}" for each in top[6].features])
        page.reload()


def test_a_shared_link_asks_a_new_browser_for_the_token(server, page):
    page.context.clear_cookies()
    page.goto(f"{server.origin}/reports/s/index.html#live?text=suta")
    page.get_by_label("Token").fill(server.address.partition("token=")[2])
    page.keyboard.press("Enter")
    expect(page.get_by_label("Text")).to_have_value("suta")
