"""`publish`, against a hub on loopback."""

import json

import pandas
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from sae_pipeline import load_sae
from sae_pipeline.cli import app
from sae_pipeline.errors import ConfigError


@pytest.fixture
def publish(text_bench, hub, monkeypatch):
    text_bench.settings["saes"]["s"] |= {"rows": 2048, "sweep": {"k": [2, 4]}}
    text_bench.build("labels")
    monkeypatch.chdir(text_bench.root)

    def run(*arguments):
        output = CliRunner().invoke(app, ["publish", *arguments], catch_exceptions=False).output
        root = hub.folder / hub.commit
        return output, {str(each.relative_to(root)): each for each in root.rglob("*") if each.is_file()}

    return run


def test_it_is_private_holds_nothing_local_and_loads_again(publish, text_bench, hub, gpt2):
    output, files = publish("s", "lab/saes")
    assert hub.private is True
    assert "(private)" in output
    names = ("cfg.json", "metrics.json", "sae_weights.safetensors")
    assert sorted(files) == ["README.md", *(f"s__k{k}/{name}" for k in (2, 4) for name in names)]
    for file in files.values():
        assert not any(
            each.encode() in file.read_bytes() for each in (str(gpt2.parent), gpt2.name + '"', ".txt", "kalo")
        )
    card, fvu = ModelCard.load(files["README.md"]), text_bench.manifest("evals/s__k4")["details"]["metrics"]["fvu"]
    assert card.data.library_name == "saelens"
    assert all(
        each in card.text for each in (f"{fvu:.4g}", "`transformer.h.1`", 'from_pretrained("lab/saes", "s__k4")')
    )
    ours, theirs = load_sae("artifacts/saes/s__k4"), load_sae("hf://lab/saes/s__k4")
    assert torch.equal(ours.W_enc, theirs.W_enc)
    with pytest.raises(ConfigError, match="pass the model"):
        theirs.attach()
    torch.testing.assert_close(
        theirs.attach(AutoModelForCausalLM.from_pretrained(gpt2)).codes("kalo"), ours.attach().codes("kalo")
    )


def test_examples_come_and_go_and_the_rest_of_the_card_stays(publish):
    _, files = publish("s__k2", "lab/saes", "--examples", "--model", "lab/tiny")
    examples = pandas.read_parquet(files["s__k2/examples.parquet"])
    assert examples.text.str.contains("kalo").any()
    assert "path" not in examples
    assert json.loads(files["s__k2/cfg.json"].read_text())["metadata"]["model_name"] == "lab/tiny"
    assert ModelCard.load(files["README.md"]).data.base_model == ["lab/tiny"]
    files["README.md"].write_text(files["README.md"].read_text() + "\nMy own words.\n")
    publish("s__k4", "lab/saes")
    _, files = publish("artifacts/saes/s__k2", "lab/saes")
    card = files["README.md"].read_text()
    assert [card.count(each) for each in ("My own words", "## s__k2", "## s__k4", "examples.parquet")] == [1, 1, 1, 0]
    assert not any(name.endswith(".parquet") for name in files)


def test_a_public_repository_needs_the_flag_and_a_refusal_is_explained(publish, hub):
    assert "(public)" in publish("s__k2", "lab/saes", "--public")[0]
    commit = hub.commit
    with pytest.raises(ConfigError, match="is public, so nothing was uploaded"):
        publish("s__k4", "lab/saes")
    hub.failure = lambda method, path: 403 if method == "POST" and "/commit/" in path else None
    with pytest.raises(ConfigError, match="hf auth login"):
        publish("s__k4", "lab/saes", "--public")
    assert hub.commit == commit
