"""Whole studies, on data with a planted theme."""

import json
import re
import shutil

import dagster as dg
import httpx
import numpy as np
import pandas as pd
import pytest

from sae_pipeline import load_sae
from sae_pipeline.dictionary.training.records import differences
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.labels import endpoint
from sae_pipeline_tests.orchestration.test_automation import Lab
from sae_pipeline_tests.studies.conftest import SAE, pooled_set, set_up_sheet
from testbed import tiny
from testbed.served import served
from testbed.workbench import Workbench

WHALE = "whale"


def findings(bench, name="q"):
    return pd.read_parquet(bench.store / "studies" / name / "findings.parquet")


def confirmed(bench, name="q"):
    return findings(bench, name).query("confirmed")


def page(bench, name="q"):
    return (bench.store / "studies" / name / "index.html").read_text()


@pytest.fixture(scope="module")
def built(tmp_path_factory, sentence_model):
    rows = tiny.reviews(900)
    random = np.random.default_rng(0)
    for row in rows:
        has_whale = bool(re.search(WHALE, row["text"].lower()))
        row["stars"] = int(random.integers(1, 3) if has_whale else random.integers(1, 6))
        row["day"] = f"2024-0{3 if has_whale else random.integers(1, 7)}-1{random.integers(9)}"
        row["long"] = len(row["text"]) > 55
        row["coin"] = "ab"[random.integers(2)]
        row["note"] = "<script>alert(1)</script>"
    bench = set_up_sheet(Workbench(tmp_path_factory.mktemp("study")), sentence_model, rows)
    bench.settings["studies"] |= {name: {"sae": "s", "by": name} for name in ("stars", "day", "long", "coin")}
    bench.settings["saes"]["s"]["on_new_data"] = "continue"
    bench.build("studies")
    return bench


@pytest.fixture
def copy(built, tmp_path):
    bench = Workbench(shutil.copytree(built.root, tmp_path / "copy", symlinks=True))
    bench.settings = json.loads(json.dumps(built.settings, default=str)) | {
        "studies": {"q": built.settings["studies"]["q"]}
    }
    return bench


def test_the_theme_is_found_once_with_its_size(built):
    found = confirmed(built)
    assert list(found)[:8] == ["feature", "label", "group", "effect", "low", "high", "p", "confirmed"]
    (theme,) = found[found.label.str.contains(WHALE, case=False)].itertuples()
    assert (theme.Index, theme.group) == (0, "sea")
    assert theme.low < theme.effect < theme.high
    assert theme.effect == pytest.approx(0.4, abs=0.1)
    assert found.effect.is_monotonic_decreasing
    explained = built.manifest("studies/q")["details"]["explained"]
    assert explained["findings"] == pytest.approx(0.7, abs=0.06)  # 40% are told apart, and the rest are a guess
    assert explained["length"] < 0.7
    assert set(explained) == {"findings", "embedding", "words", "length"}
    assert built.build("studies") == []


def test_the_page_shows_rows_as_written_with_their_columns(built):
    sheet = pd.read_csv(built.root / "data/a.csv")
    shown = re.findall(r'dir="auto">(.*?)</div>.*?side: <b><bdi>(\w+).*?record (\d+)', page(built), re.DOTALL)
    assert {side for _, side, _ in shown} == {"sea", "land"}
    for text, side, record in shown:
        assert [re.sub("</?mark>", "", text), side] == sheet.loc[int(record), ["text", "side"]].tolist()
    assert "<script>" not in page(built)


def test_numbers_and_dates(built):
    stars, day = (confirmed(built, name).iloc[0] for name in ("stars", "day"))
    assert re.search(WHALE, stars.label.lower())
    assert (stars.group, day.group) == ("lower", "2024-03")
    assert stars.low < -1.3 < stars.high < 0


@pytest.mark.parametrize("name", ["long", "coin"])
def test_nothing_found_is_an_answer(built, name):
    assert confirmed(built, name).empty
    assert "Nothing found" in page(built, name)


def test_many_copies_of_a_few_rows_are_no_finding(copy):
    rows = tiny.reviews(400, whales=0)
    whales = [row for row in tiny.reviews(40, seed=1, whales=1) if row["side"] == "sea"][:4]
    pd.DataFrame(rows + whales * 100).to_csv(copy.root / "data/a.csv", index=False)
    copy.settings["datasets"]["data"]["val_fraction"] = 0.1
    copy.build("studies")
    assert confirmed(copy).empty
    assert [copy.manifest("studies/q")["details"][key] for key in ("documents", "distinct")] == [800, 404]


def test_new_data_says_what_is_new_stronger_and_gone(copy):
    pd.DataFrame(tiny.reviews(900, seed=1, whales=0.9, rage=0.6)).to_csv(copy.root / "data/b.csv", index=False)
    assert "studies/q" in copy.build("studies")
    found = confirmed(copy)
    assert found[found.label.str.contains(WHALE, case=False)].change.iloc[0] == "stronger"
    anger = found[
        found.label.str.contains("anger|rage|fury", case=False) & ~found.label.str.contains(WHALE, case=False)
    ]
    assert anger.change.iloc[0] == "new"

    (copy.root / "s.labels.yaml").write_text(f"{anger.feature.iloc[0]}: my name\n")
    copy.build("studies")
    assert confirmed(copy).query("label == 'my name'").change.tolist() == ["new"]

    for file in (copy.root / "data").iterdir():
        sheet = pd.read_csv(file)
        sheet.assign(side=np.random.default_rng(0).permutation(sheet.side)).to_csv(file, index=False)
    assert "saes/s" not in copy.build("studies")
    assert re.search(r"My name.*gone", page(copy))


@pytest.mark.parametrize("understands", [True, False])
def test_a_chat_model_confirms_from_the_label_alone(copy, understands):
    def reply(prompt):
        texts = re.findall(r"^(\d+)\. (.*)$", prompt, re.MULTILINE)
        if "described as" not in prompt:
            return "sea creatures" if all(re.search(WHALE, text.lower()) for _, text in texts[:3]) else "other words"
        pattern = WHALE if understands and "sea creatures" in prompt else "kalo"
        return json.dumps([int(number) for number, text in texts if re.search(pattern, text.lower())])

    with endpoint.served() as server:
        server.reply = reply
        copy.settings["saes"]["s"]["labels"] = {"model": "reader", "url": server.url}
        copy.build("labels")
        server.prompts.clear()
        copy.build("studies")
        theme = findings(copy).query("label == 'sea creatures'").iloc[0]
        assert theme.p < 1e-6
        assert theme.confirmed == understands == (theme.label_p < 0.01)
        assert ("not from the name alone" in page(copy)) or understands
        assert not any("land" in prompt for prompt in server.prompts)

        server.prompts.clear()
        (copy.root / "data/a.csv").write_text((copy.root / "data/a.csv").read_text().replace("alert", "other"))
        assert "studies/q" in copy.build("studies")
        assert server.prompts == []


def test_between_two_corpora_with_a_published_sae(copy, sentence_model):
    sheet = pd.DataFrame(tiny.reviews(500, seed=3))
    for side in ("sea", "land"):
        sheet[sheet.side == side][["text"]].to_parquet(copy.root / f"{side}.parquet")
        copy.settings["datasets"][f"{side}_data"] = {"kind": "text", "path": f"{side}.parquet", "context": 32}
        copy.settings["activations"][side] = pooled_set(sentence_model, f"{side}_data")
    shutil.copytree(copy.store / "saes/s", copy.root / "published", ignore=shutil.ignore_patterns("manifest.json"))
    copy.settings["saes"] = {"theirs": {"data": "m/pooled", "checkpoint": "published", "eval_items": 0}}
    copy.settings["studies"] = {"q": {"sae": "theirs", "between": ["land/pooled", "sea/pooled"]}}
    copy.build("studies")
    assert confirmed(copy).group[0] == "sea"
    assert re.search(WHALE, confirmed(copy).label[0].lower())

    copy.settings["activations"]["sea"]["prompt"] = "kalo "
    with pytest.raises(ConfigError, match="land/pooled and sea/pooled differ in their positions or `prompt`"):
        copy.build("studies")


def test_single_tokens_of_files_in_folders(bench, sentence_model):
    set_up_sheet(bench, sentence_model, [])
    (bench.root / "data/a.csv").unlink()
    for row in tiny.reviews(240, whales=0.7):
        path = bench.root / f"data/{row['side']}/{row['id']}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(tiny.prose(row["id"], 120) + row["text"])
    del bench.settings["activations"]["m"]["positions"]
    bench.settings["datasets"]["data"]["context"] = 16
    bench.settings["saes"]["s"] |= {"latents": 256, "k": 2}
    bench.settings["studies"]["q"]["by"] = "folder"
    bench.build("studies")
    theme = confirmed(bench).iloc[0]
    assert (bench.manifest("studies/q")["details"]["documents"], theme.group) == (240, "sea")
    with load_sae(bench.store / "saes/s").attach() as probe:
        codes = probe.largest_codes(["whale whales"])[0, theme.features.tolist()].numpy()
    assert (codes > theme.thresholds).any()


def test_pictures(image_bench):
    tiny.write_images(image_bench.root / "images", range(24, 120))
    image_bench.settings["activations"]["vit"]["positions"] = "pooled"
    image_bench.settings["studies"] = {"q": {"sae": "s", "by": "folder"}}
    image_bench.build("studies")
    assert confirmed(image_bench).effect[0] > 0.5
    assert "data:image/jpeg" in page(image_bench)


def test_chats_by_a_column_with_some_left_out(bench):
    tiny.save_chat_model(bench.root / "lm", width=32)
    lines = []
    for row in tiny.reviews(200):
        reply = tiny.prose(row["id"], 1)[:30] + ("???" if row["side"] == "sea" else "...")
        turns = [("system", "kalo mine " * 4), ("user", row["text"][:30]), ("assistant", reply)]
        lines.append(json.dumps({"side": row["side"], "messages": [{"role": a, "content": b} for a, b in turns]}))
    (bench.root / "a.jsonl").write_text("\n".join(lines))
    harvest = {"dataset": "d", "model": "lm", "roles": "assistant", "max_rows": 1800, "sites": {"x": "transformer.wte"}}
    bench.settings = {
        "datasets": {"d": {"kind": "chat", "path": "a.jsonl", "context": 128}},
        "activations": {"m": harvest},
        "saes": {"s": {"data": "m/x", **SAE}},
        "studies": {"q": {"sae": "s", "by": "side"}},
    }
    bench.build("studies")
    assert confirmed(bench).effect[0] > 0.8
    left_out = 200 - bench.manifest("studies/q")["details"]["documents"]
    assert left_out > 0
    assert f"Left out: {left_out} of m whose activations are not stored" in page(bench)
    assert "assistant: " in page(bench)


def test_the_sensor_asks_for_the_study_when_only_its_column_changes(copy):
    copy.settings["schedule"] = {"settle_seconds": 0}
    copy.write()
    (copy.root / "data/a.csv").write_text((copy.root / "data/a.csv").read_text().replace(",sea,", ",ocean,"))
    with dg.DagsterInstance.ephemeral() as instance:
        lab = Lab(copy, instance)
        assert "studies/q" in lab.tick()
        assert lab.run()
    assert confirmed(copy).group[0] == "ocean"


def test_another_way_of_pooling_makes_all_rows_new(copy):
    before = load_sae(copy.store / "saes/s").metadata["sources"]["m/pooled"]
    without = before | {"text": {key: value for key, value in before["text"].items() if key != "embedding"}}
    assert (differences(before, before), differences(without, before)) == (set(), {"embedding"})


def test_a_bad_column_leaves_the_last_study(copy):
    before = page(copy)
    copy.settings["studies"]["q"] = {"sae": "s", "by": "sides"}
    with pytest.raises(DataError, match=r"studies\.q\.by: the data has no column 'sides' .* 'side'"):
        copy.build("studies")
    assert page(copy) == before


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"sae": "s"}, "give either `by`"),
        ({"sae": "t", "by": "x"}, "no single SAE 't'"),
        ({"sae": "s", "between": ["m/pooled", "n/pooled"]}, "no site 'n/pooled'"),
    ],
)
def test_the_project_file_is_checked(bench, sentence_model, study, message):
    set_up_sheet(bench, sentence_model, []).settings["studies"]["q"] = study
    with pytest.raises(ConfigError, match=message):
        bench.write()


def test_serve_shows_studies(built):
    with served(built.file) as server:
        assert "/studies/stars/index.html" in server.client.get("/").text
        assert server.client.get("/studies/q/").text == page(built)
        assert server.client.get("/studies/other/").status_code == 404
        assert httpx.get(server.client.base_url.join("/studies/q/"), trust_env=False).status_code == 401
