"""The report in headless Chromium, from an unzipped copy."""

import shutil

import pytest

from sae_pipeline_tests import browser, tiny

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)></script> é日本🙂 "


def unzipped(bench, tmp_path):
    bench.build()
    archive = shutil.make_archive(tmp_path / "report", "zip", bench.store / "reports/s")
    shutil.unpack_archive(archive, tmp_path / "sent")
    shutil.rmtree(bench.store)
    return (tmp_path / "sent" / "index.html").as_uri()


def column(page, number):
    return page.locator(f"tbody tr td:nth-child({number})").all_inner_texts()


def test_text_report(text_bench, tmp_path):
    (text_bench.root / "text" / "<b>odd & name.txt").write_text(tiny.prose(99, 2000).replace(".\n", f" {MARKUP}\n"))
    url = unzipped(text_bench, tmp_path)
    with browser.page() as page:
        page.goto(url)
        page.wait_for_selector("tbody .text")
        assert f"{text_bench.settings['saes']['s']['k']}.0" in page.inner_text(".tiles")
        assert page.locator("svg.chart").count() == 4

        page.select_option("select", "All")
        page.get_by_role("button", name="Feature").click()
        assert [text.strip() for text in column(page, 1)] == [f"#{number}" for number in range(25)]
        page.get_by_role("button", name="Next").click()
        assert column(page, 1)[0].strip() == "#25"
        page.get_by_role("button", name="Density").click()
        densities = [float(text.rstrip("%")) for text in column(page, 2)]
        assert densities == sorted(densities, reverse=True)

        word = page.locator("tbody .chip").first.inner_text().strip("·").replace("↵", "") or "ka"
        page.fill("input", word)
        assert word in column(page, 4)[0]
        page.fill("input", "no such token")
        assert "No feature matches" in page.inner_text(".controls")

        seen = ""
        for number in range(64):
            page.goto(f"{url}#feature-{number}")
            page.wait_for_selector(f"h2:text-is('Feature #{number}')")
            seen += page.inner_text("main")
            assert page.locator("main img, main script, .note b").count() == 0
        assert all(text in seen for text in ("<b>odd & name.txt", "<img", "日本🙂", "Promotes", "Strongest examples"))
        assert "\ufffd" not in seen
        assert (page.errors, page.blocked) == ([], [])


def test_pixel_report_shows_atoms_and_heat_maps(image_bench, tmp_path):
    image_bench.settings["activations"] = {"raw": {"dataset": "images", "model": "pixels", "patch_size": 8}}
    image_bench.settings["saes"]["s"]["data"] = "raw/patches"
    url = unzipped(image_bench, tmp_path)
    with browser.page() as page:
        page.goto(url)
        page.click(".atoms a")
        page.wait_for_selector(".atom.large")
        page.wait_for_function("document.querySelector('.pictures img').naturalWidth === 32")
        assert page.locator(".pictures canvas").first.get_attribute("width") == "4"
        assert ".png" in page.inner_text(".pictures .note")
        assert (page.errors, page.blocked) == ([], [])
