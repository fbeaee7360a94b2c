"""`explain`, `tag`, and the flags of `train` for a sheet."""

import json

import pandas as pd
import pyarrow
import pytest
import torch
import yaml
from pyarrow import parquet

from sae_pipeline import load_sae, open_activations, open_features
from sae_pipeline.analysis.exports import tags
from sae_pipeline.cli.quickstart import pooled, writing
from sae_pipeline.cli.quickstart.data import GivenData
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline.errors import PipelineError
from sae_pipeline_tests.studies.conftest import set_up_sheet
from testbed import tiny
from testbed.workbench import Workbench


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sentence_model):
    bench = set_up_sheet(Workbench(tmp_path_factory.mktemp("tagging")), sentence_model, tiny.reviews(200))
    bench.settings["saes"]["s"]["rows"] = 4096
    bench.build("labels")
    return bench


def test_explain_goes_from_a_sheet_to_a_study_and_adds_a_second(command, tmp_path, sentence_model):
    sheet = pd.DataFrame(tiny.reviews(400)).rename(columns={"text": "Review", "side": "Côté (x)"})
    sheet.assign(coin=sheet.id % 2).to_csv("my reviews.csv", sep=";", index=False)
    said = command("explain", "my reviews.csv", "--by", "Côté (x)", "--model", sentence_model)
    project = tmp_path / "study-my-reviews"
    assert said.endswith(f"study: {project}/artifacts/studies/Cote_x/index.html\n")
    assert "  sea: " in said

    rows = (project / "artifacts/memmaps/model/pooled").resolve()
    assert "coin: nothing found" in command("explain", "my reviews.csv", "--by", "coin", "--model", sentence_model)
    assert (project / "artifacts/memmaps/model/pooled").resolve() == rows
    assert list(yaml.safe_load((project / "sae.yaml").read_text())["studies"]) == ["Cote_x", "coin"]

    command("tag", "topics", "my reviews.csv", "out.parquet", "-p", project)
    assert pd.read_parquet("out.parquet").features.map(len).max() > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--by", "sides"], "no column 'sides'.*Did you mean 'side'"),
        (["--by", "id"], "holds ids"),
        (["--by", "same"], "'same' is '1' wherever"),
        (["--by", "folder"], "not in two or more subfolders"),
        (["--by", "side", "--text", "body"], "no column 'body'; set `--text` to one of its columns"),
    ],
)
def test_explain_refuses_before_it_writes_anything(command, tmp_path, flags, message):
    pd.DataFrame(tiny.reviews(100)).assign(same=1).to_csv("a.csv", index=False)
    with pytest.raises(PipelineError, match=message):
        command("explain", "a.csv", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_the_default_model_goes_by_language(tmp_path, embedder):
    def model_for(text):
        (tmp_path / "a.txt").write_text(text)
        return pooled.default_model(GivenData(str(tmp_path / "a.txt")))

    assert model_for("The delivery was late, and the box had a dent.") == str(embedder)
    assert "multilingual" in model_for("Die Lieferung kam spät, und in der Kiste war eine Delle.")


def test_train_takes_columns_and_pools_at_the_last_states(tmp_path):
    model = tiny.as_sentence_embedder(tiny.save_gpt2(tmp_path / "model"))
    pd.DataFrame(tiny.reviews(100)).rename(columns={"text": "body"}).to_parquet(tmp_path / "a.parquet")
    flags = {"text": "body", "pooled": True, "context": 32}
    request = Request(str(model), str(tmp_path / "a.parquet"), label="side", **flags)
    settings = yaml.safe_load(writing.write_project(request, tmp_path / "run", "cpu", print).read_text())
    assert settings["datasets"]["data"].items() >= {"text_field": "body", "label_field": "side"}.items()
    assert (
        settings["activations"]["model"].items()
        >= {"positions": "pooled", "sites": {"pooled": "transformer.ln_f"}}.items()
    )
    with pytest.raises(PipelineError, match="no column 'kind'; set `--label`"):
        writing.write_project(Request(str(model), request.data, label="kind", **flags), tmp_path / "b", "cpu", print)


def test_tag_keeps_every_row_and_column_in_order(command, trained, monkeypatch):
    monkeypatch.setattr(tags, "_TEXTS_AT_ONCE", 16)
    sheet = pd.DataFrame(tiny.reviews(50) + tiny.reviews(50, seed=9)).rename(columns={"text": "Text"})
    sheet.loc[[3, 70], "Text"] = [None, tiny.prose(3, 30_000)]
    sheet.loc[90, "Text"] = sheet.Text[4]
    sheet = sheet.assign(zip="01234", price=[1] * 99 + [2.5], good=True)
    sheet.to_csv("a.csv", index=False)
    assert "100 rows, of which 1 are empty" in command("tag", "s", "a.csv", "out.parquet", "-p", trained.file)
    tagged = pd.read_parquet("out.parquet")
    assert list(tagged) == [*sheet, "features", "activations", "labels"]
    pd.testing.assert_frame_equal(tagged[list(sheet)], sheet)

    sae, features = load_sae(trained.store / "saes/s"), open_features(trained.store / "features/s")
    dense = torch.zeros(100, 64)
    for row in tagged.itertuples():
        dense[row.Index, row.features.tolist()] = torch.tensor(row.activations.tolist())
        assert row.activations.tolist() == sorted(row.activations, reverse=True)
        assert row.labels.tolist() == [features[each].label for each in row.features]
    stored = open_activations(trained.store / "memmaps/m/pooled", "all")
    seen = {record: at for at in range(len(stored)) if (record := stored.origin(at).record) < 50 and record != 3}
    assert ((dense[list(seen)] - sae.encode(stored[list(seen.values())])).abs() > 0.01).float().mean() < 0.002
    assert not dense[3].any()
    torch.testing.assert_close(dense[90], dense[4], atol=1e-4, rtol=1e-3)


def test_tag_keeps_bad_records_in_place_and_the_datas_own_labels(command, trained, tmp_path, caplog):
    lines = [json.dumps(row | {"labels": [1], "odd": [1, "a"][row["id"] % 2]}) for row in tiny.reviews(20)]
    lines[2] = lines[19] = "{broken"
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    command("tag", trained.store / "saes/s", "a.jsonl", "out.parquet")
    tagged = pd.read_parquet("out.parquet")
    assert tagged.id.fillna(-1).tolist() == [-1 if at in (2, 19) else at for at in range(20)]
    assert (tagged.labels[0].tolist(), tagged.odd[:2].tolist(), list(tagged)[-1]) == ([1], ["1", "a"], "sae_labels")
    assert "line 3 is not valid JSON" in caplog.text


def test_tag_changes_no_value_or_type(command, trained, tmp_path):
    columns = {
        "text": ["kalo", "mine"],
        "image": ["https://example.org/a.png", None],
        "at": pyarrow.array([1, 2], pyarrow.timestamp("ns")),
        "hash": pyarrow.array([2**64 - 1, 0], pyarrow.uint64()),
        "small": pyarrow.array([0.1, None], pyarrow.float32()),
        "kind": pyarrow.array(["a", "b"]).dictionary_encode(),
        "none": pyarrow.array([None, None], pyarrow.string()),
    }
    parquet.write_table(pyarrow.table(columns), "a.parquet")
    (tmp_path / "a.csv").write_text("text,version,sku,region\nkalo,1.1,12E3,NA\nmine,1.10,5,NA\n")
    (tmp_path / "a.json").write_text('[{"text": "kalo", "id": 12345678901234567890, "x": 0.5}, {"x": 2}]')
    for name in ("parquet", "csv", "json"):
        command("tag", trained.store / "saes/s", f"a.{name}", f"{name}.parquet")
    assert parquet.read_table("parquet.parquet", columns=list(columns)).equals(pyarrow.table(columns))
    assert pd.read_parquet("csv.parquet").iloc[:, 1:4].to_numpy().tolist() == [
        ["1.1", "12E3", "NA"],
        ["1.10", "5", "NA"],
    ]
    assert pd.read_parquet("json.parquet").x.tolist() == [0.5, 2]
    assert pd.read_parquet("json.parquet").id[0] == "12345678901234567890"


def test_tag_takes_folders_of_pictures_and_refuses_what_does_not_fit(command, image_bench, trained, tmp_path):
    image_bench.build("saes")
    sae, folder = image_bench.store / "saes/s", image_bench.root / "images"
    command("tag", sae, folder, "out.parquet")
    first = pd.read_parquet("out.parquet").iloc[0]
    largest = load_sae(sae).attach().codes(folder / first.file)[0].amax(0)
    assert first.activations.tolist() == pytest.approx(largest[first.features.tolist()].tolist(), abs=1e-3)

    with pytest.raises(PipelineError, match=r"is images, and .* was trained on text"):
        command("tag", trained.store / "saes/s", folder, "other.parquet")
    pd.DataFrame(tiny.reviews(5)).to_parquet("a.parquet")
    with pytest.raises(PipelineError, match="would be overwritten"):
        command("tag", trained.store / "saes/s", "a.parquet", "a.parquet")
