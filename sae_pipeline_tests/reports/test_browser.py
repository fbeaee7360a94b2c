"""The report in headless Chromium."""

import io
import re
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_features
from sae_pipeline.analysis.exports.checkpoints import export_checkpoint
from sae_pipeline.analysis.exports.sites import export_site
from sae_pipeline.cli import app
from sae_pipeline_tests import browser
from testbed import tiny
from testbed.workbench import Workbench

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)></script> é日本🙂 "
ROWS = ".features tbody tr"


@pytest.fixture
def page():
    with browser.page() as opened:
        yield opened
        assert (opened.errors, opened.blocked) == ([], [])


@pytest.fixture(scope="module")
def text(tmp_path_factory, gpt2):
    """An SAE that has continued once, with people's labels. Its `url` is that of an unzipped copy."""
    bench = Workbench(tmp_path_factory.mktemp("report"))
    tiny.write_texts(bench.root / "text", range(12))
    (bench.root / "text/<b>odd & name.txt").write_text(tiny.prose(99, 2000).replace(".\n", f" {MARKUP} Queequeg\n"))
    sae = {
        "data": "lm/resid",
        "latents": 128,
        "k": 4,
        "rows": 16384,
        "batch_size": 128,
        "eval_items": 8,
        "aux_weight": 0,
    }
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0.1}},
        "activations": {"lm": {"dataset": "text", "model": gpt2, "sites": {"resid": "transformer.h.1"}}},
        "saes": {"s": sae | {"on_new_data": "continue"}},
    }
    bench.build()
    (bench.root / "text/years.txt").write_text(" ".join(["1851", "1852", "7"] * 400))
    bench.build()
    (bench.root / "s.labels.yaml").write_text(
        f"5: {{label: '{MARKUP}sarcasm', note: <b>sure</b>}}\n9@{'0' * 12}: <i>gone</i>\n7: grief\n"
    )
    bench.build()
    shutil.unpack_archive(
        shutil.make_archive(bench.root / "report", "zip", bench.store / "reports/s"), bench.root / "sent"
    )
    bench.url, bench.features = (bench.root / "sent/index.html").as_uri(), open_features(bench.store / "features/s")
    return bench


def listed(page):
    return [int(each.strip(" #")) for each in page.locator(f"{ROWS} .of-number").all_inner_texts()]


def expect_listed(page, numbers):
    expect(page.locator(f"{ROWS} .of-number")).to_have_text([f"#{number}" for number in numbers][:25])


def test_users_text_is_never_markup(text, page):
    page.goto(text.url)
    page.wait_for_selector("tbody .text")
    assert "4.0" in page.inner_text(".tiles")
    assert page.locator("svg.chart").count() == 4
    assert "<i>gone</i>" in page.inner_text(".warning:has(table)")
    seen = ""
    for number in {5, *(each.number for each in text.features.search("odd"))}:
        page.goto(f"{text.url}#feature-{number}")
        page.wait_for_selector(f"h2:text-is('Feature #{number}')")
        seen += page.inner_text("main")
        assert page.locator("main img, main script, .note b, .text b").count() == 0
    wanted = (
        "<b>odd & name.txt",
        "<img",
        "日本🙂",
        "Promotes",
        "Strongest examples",
        "<b>sure</b>",
        f"5@{text.features[5].id}",
    )
    assert [each for each in wanted if each not in seen] == []
    assert "\ufffd" not in seen


def test_the_url_keeps_the_table_and_back_keeps_the_place(text, page):
    page.goto(text.url)
    page.select_option("select", "all")
    page.get_by_role("button", name="Feature", exact=True).click()
    expect_listed(page, range(25))
    page.get_by_role("button", name="Density").click()
    page.fill("input", "text")
    page.get_by_role("button", name="Next").click()
    found = text.features.search("text")
    expected = [each.number for each in sorted(found, key=lambda each: (-float(f"{each.density:.5g}"), each.number))][
        25:
    ]
    expect_listed(page, expected)
    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    expect_listed(page, expected)
    assert (page.input_value("input"), page.input_value("select")) == ("text", "all")
    link = page.locator(f"{ROWS} a").last
    link.scroll_into_view_if_needed()
    scroll = page.evaluate("scrollY")
    link.click()
    page.wait_for_selector(".columns")
    assert scroll > 300
    assert page.evaluate("scrollY") == 0
    for move in (page.go_back, page.reload):
        move()
        expect_listed(page, expected)
        page.wait_for_function(f"Math.abs(scrollY - {scroll}) < 2")
    link.click()
    page.wait_for_selector(".columns")
    page.reload()
    page.get_by_role("link", name="All", exact=True).click()
    expect_listed(page, expected)


def test_a_feature_has_its_own_title_and_on_a_phone_its_examples_come_first(text, page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{text.url}#feature-7")
    expect(page).to_have_title("#7 grief · s: feature report")
    assert page.locator(".example").first.bounding_box()["y"] < 600


def test_the_tiles_count_what_the_filters_list(text, page):
    densities = np.array([each.density for each in text.features])
    for name, count in (("dead", (densities == 0).sum()), ("dense", (densities > 0.1).sum())):
        page.goto(text.url)
        tile = page.locator(f".tiles a[href='#?filter={name}']")
        assert float(tile.inner_text().rstrip("%")) == pytest.approx(100 * count / 128, rel=5e-3)
        tile.click()
        expect(page.get_by_role("status")).to_contain_text(f"of {count}" if count else "No feature matches")


def test_search_finds_what_python_finds_and_keeps_to_the_filter(text, page):
    page.goto(f"{text.url}#?filter=all")
    for query in ("Queequeg", "1851", "7", "#100", "years.txt", "sarcasm", "sure", "odd name", "kalo", "(["):
        found = [each.number for each in text.features.search(query)]
        assert found or query == "(["
        page.fill("input", query)
        expect_listed(page, found)
        expect(page.locator("th[aria-sort]")).to_have_count(0)
    page.fill("input", "sadness")
    expect_listed(page, [7])
    page.fill("input", "kalo")
    page.get_by_role("button", name="Largest").click()
    expect_listed(page, [each.number for each in sorted(text.features.search("kalo"), key=lambda each: -each.max)])
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Largest")
    page.goto(f"{text.url}#?filter=all&sort=-steers")
    expect(page.locator(f"{ROWS} a").first).to_have_text(
        f"#{max(text.features, key=lambda each: each.steers or 0).number}"
    )
    page.goto(f"{text.url}#?filter=all")
    page.fill("input", "text")
    page.select_option("select", "person")
    expect_listed(page, [each.number for each in text.features.search("text") if each.by == "person"])
    page.get_by_role("button", name=re.compile("that the filter hides")).click()
    expect_listed(page, [each.number for each in text.features.search("text")])


def test_unreliable_labels_and_changes_are_shown(text, page):
    page.goto(f"{text.url}#?filter=unreliable&sort=number")
    expect_listed(page, weak := [each.number for each in text.features if each.reliable is False])
    assert page.locator(f"{ROWS} .badge").all_inner_texts() == ["unreliable"] * min(len(weak), 25)
    page.get_by_role("link", name="What changed").click()
    changes = text.manifest("saes/s")["details"]["changes"]
    expect(page.locator(".tiles")).to_contain_text(re.compile(f"kept{changes['kept']}.*reborn{changes['reborn']}"))
    assert "Continuing, with" in page.inner_text("main")
    page.get_by_role("link", name=f"All {changes['reborn']}").click()
    expect(page.get_by_role("status")).to_contain_text(f"of {changes['reborn']}")
    assert {text.features[number].status for number in listed(page)} == {"reborn"}


def test_the_keyboard_keeps_its_focus(text, page):
    page.goto(f"{text.url}#?filter=all&sort=number")
    for name, presses, first in (("Next", 6, 125), ("Feature", 1, 127)):
        (button := page.get_by_role("button", name=name, exact=True)).focus()
        for _ in range(presses):
            page.keyboard.press("Enter")
        expect(page.locator(f"{ROWS} a").first).to_have_text(f"#{first}")
        expect(button).to_be_focused()
    page.locator(f"{ROWS} a").nth(2).press("Enter")
    page.locator("#previous").press("Enter")
    expect(page.locator(".controls h2")).to_have_text("Feature #124")
    expect(page.locator("#previous")).to_be_focused()
    page.go_back()
    page.go_back()
    expect(page.get_by_role("link", name="#125", exact=True)).to_be_focused()


def fits_a_phone_and_has_a_dark_theme(page):
    page.set_viewport_size({"width": 360, "height": 740})
    wide = "[...document.querySelectorAll('html, .card')].filter(each => each.scrollWidth > each.clientWidth)"
    assert page.evaluate(f"{wide}.map(each => each.innerText.slice(0, 40))") == []
    brightness = {}
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = np.asarray(Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("L")).mean()
    assert brightness["dark"] < 70 < 180 < brightness["light"]


@pytest.mark.parametrize("place", ["", "#feature-5", "#changes"])
def test_a_phone_and_a_dark_theme(text, page, place):
    page.goto(text.url + place)
    page.wait_for_selector("main .card")
    fits_a_phone_and_has_a_dark_theme(page)


def test_a_page_that_is_open_during_a_rebuild_asks_for_a_reload(array_bench, page):
    array_bench.settings["saes"]["s"] |= {"latents": 128, "rows": 2560}
    array_bench.build()
    page.goto(f"{(array_bench.store / 'reports/s/index.html').as_uri()}#?filter=all&sort=number")
    expect_listed(page, range(25))
    array_bench.settings["saes"]["s"]["seed"] = 1
    array_bench.build()
    page.evaluate("location.hash = '#feature-100'")
    expect(page.get_by_role("alert")).to_contain_text("has been rebuilt")
    assert page.locator(".columns").count() == 0
    page.get_by_role("button", name="Reload").click()
    expect(page.locator("code.whole")).to_contain_text(open_features(array_bench.store / "features/s")[100].id)


def test_a_sweeps_links_work_wherever_it_lies(array_bench, tmp_path, page):
    array_bench.settings["activations"]["rows"]["val_fraction"] = 0
    array_bench.settings["saes"]["s"] |= {"sweep": {"k": [10, 2], "seed": [0, 1]}, "rows": 2560}
    array_bench.build("evals")
    array_bench.materialize("reports/s")
    sweep, variant = array_bench.store / "reports/s", array_bench.store / "reports/s__k2__seed1"
    export_site(sweep, tmp_path / "site")
    with tarfile.open(tmp_path / "site.tar", "w") as archive:
        archive.add(tmp_path / "site", "untarred")
    shutil.unpack_archive(tmp_path / "site.tar", tmp_path, filter="data")
    shutil.unpack_archive(shutil.make_archive(tmp_path / "sweep", "zip", sweep), tmp_path / "unzipped")
    for folder in (sweep, sweep.resolve(), tmp_path / "untarred", tmp_path / "unzipped", variant, variant.resolve()):
        page.goto((folder / "index.html").as_uri())
        if "seed1" not in str(folder):
            page.get_by_role("link", name="s__k2__seed1").click()
        expect(page.locator(".features thead")).to_contain_text("Reproduced")
        assert "Training FVU" in (shown := page.inner_text("body"))
        page.click("#sweep")
        expect(page.locator("header")).to_contain_text("compared on training rows")
        assert "held" not in (shown + page.content()).lower()
    for expected in (["2.0", "2.0", "10.0", "10.0"], ["10.0", "10.0", "2.0", "2.0"]):
        page.get_by_role("button", name="L0").click()
        page.reload()
        expect(page.locator("#variants td:nth-child(2)")).to_have_text(expected)
    fits_a_phone_and_has_a_dark_theme(page)
    assert min(each.bounding_box()["width"] for each in page.locator(".figure > svg").all()) > 280
    dead = page.locator("#variants tr", has_text="s__k2__seed1").locator("td").last.inner_text()
    assert (
        dead
        == f"{np.mean([not each.density for each in open_features(array_bench.store / 'features/s__k2__seed1')]):.1%}"
    )
    export_site(variant, tmp_path / "alone")
    page.goto((tmp_path / "alone/index.html").as_uri())
    page.wait_for_selector(ROWS)
    assert page.locator("#sweep").count() == 0


def test_pixel_report_shows_atoms_and_heat_maps_that_leave_the_picture_visible(image_bench, page):
    image_bench.settings["activations"] = {"raw": {"dataset": "images", "model": "pixels", "patch_size": 8}}
    image_bench.settings["saes"]["s"]["data"] = "raw/patches"
    image_bench.build()
    page.goto((image_bench.store / "reports/s/index.html").as_uri())
    page.click(".atoms a")
    page.wait_for_selector(".atom.large")
    page.wait_for_function("document.querySelector('.pictures img').naturalWidth === 32")
    feature = open_features(image_bench.store / "features/s")[int(page.url.rpartition("-")[2])]
    opacity = "canvas.getContext('2d').getImageData(32 + 64 * (at % 4), 32 + 64 * (at >> 2), 1, 1).data[3]"
    centres = f"canvas => [...Array(16).keys()].map(at => {opacity})"
    opacities = np.array(page.locator(".pictures canvas").first.evaluate(centres)) / 255
    assert np.flatnonzero(opacities).tolist() == list(feature.examples[0].activations)
    assert opacities.max() < 0.4
    assert f"{feature.max:.3g}" in page.inner_text(".legend")
    assert ".png" in page.inner_text(".pictures .note")
    page.get_by_label("Show heat maps").uncheck()
    expect(page.locator(".pictures canvas").first).to_be_hidden()


def test_a_checkpoint_on_other_data_and_beside_another(array_bench, page, monkeypatch):
    array_bench.build("saes")
    export_checkpoint(load_sae(array_bench.store / "saes/s"), array_bench.root / "theirs", "sparsify")
    np.save(array_bench.root / "other.npy", np.load(array_bench.root / "rows.npy")[:, ::-1])
    array_bench.settings["activations"]["other"] = {"arrays": {"x": "other.npy"}}
    array_bench.settings["saes"]["t"] = {"checkpoint": "theirs", "data": "other/x", "eval_data": "rows/x"}
    array_bench.build("labels")
    (array_bench.root / "t.labels.yaml").write_text("\n".join(f"{number}: '{MARKUP}'" for number in range(64)))
    array_bench.build()
    page.goto((array_bench.store / "reports/t/index.html").as_uri())
    expect(page.locator("p.card.warning")).to_contain_text("may be for other rows")
    fvu = array_bench.manifest("evals/t")["details"]["metrics"]["fvu_on_rows/x"]
    expect(page.locator(".card:has(h2:text('On other data')) > table")).to_contain_text(f"rows/x{fvu:.3g}")
    expect(page.locator("details .label").first).to_contain_text("<img")
    fits_a_phone_and_has_a_dark_theme(page)
    monkeypatch.chdir(array_bench.root)
    CliRunner().invoke(app, ["compare", "s", "t", "--data", "rows/x"], catch_exceptions=False)
    page.goto((array_bench.root / "compare-s-t/index.html").as_uri())
    assert "64 matched features" in (shown := page.inner_text("main"))
    assert "<img" in shown
    page.get_by_role("button", name="Density in B").click()
    densities = [float(each.rstrip("%")) for each in page.locator("#variants td:nth-child(6)").all_inner_texts()]
    assert densities == sorted(densities) != densities[::-1]
    fits_a_phone_and_has_a_dark_theme(page)
    link = page.locator("#variants a").first
    number = link.inner_text()
    link.click()
    expect(page.locator(".controls h2")).to_have_text(f"Feature {number}")
    page.get_by_role("link", name="All", exact=True).click()
    expect(page.get_by_label("Filter")).to_have_value("alive")  # imported rows may stand for whole documents


def test_a_crosscoders_report_is_a_diff(bench, page):
    rows, _, owners = tiny.planted_pair(32768)
    for at, name in enumerate("ab"):
        np.save(bench.root / f"{name}.npy", rows[:, at])
    sae = {"crosscode": ["rows/a", "rows/b"], "latents": 96, "k": 3, "batch_size": 256, "rows": 256 * 600}
    bench.settings = {"activations": {"rows": {"arrays": {"a": "a.npy", "b": "b.npy"}}}, "saes": {"s": sae}}
    bench.build()
    own = [each.number for each in open_features(bench.store / "features/s") if each.owner == "rows/b"]
    assert len(own) >= (owners == 1).sum()
    page.goto((bench.store / "reports/s/index.html").as_uri())
    expect(page.get_by_role("img", name="Features by relative norm")).to_be_visible()
    expect(page.locator(".card", has_text="By source").locator("tbody tr")).to_have_count(2)
    counts = page.locator(".diff .tiles b").all_inner_texts()
    assert sum(map(int, counts)) == sum(each.density > 0 for each in open_features(bench.store / "features/s"))
    norms = page.locator(".diff td[data-title='Relative norm']").all_inner_texts()
    assert {each[5:] for each in norms} == {"in rows/a", "in rows/b"}
    assert min(float(each[:4]) for each in norms) >= 0.9
    page.locator(".diff .tiles .card", has_text="Only in rows/b").get_by_role("link", name=str(len(own))).click()
    expect(page.locator(ROWS)).to_have_count(len(own))
    assert sorted(int(text.strip("# ")) for text in page.locator(f"{ROWS} .of-number").all_inner_texts()) == own
    page.locator(f"{ROWS} .of-number a").first.click()
    expect(page.locator(".card", has_text="Which source has it")).to_contain_text("Only in rows/b.")
