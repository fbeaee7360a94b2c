import json
import os

import pytest
import transformers
import yaml
from typer.testing import CliRunner

from sae_pipeline.cli import app
from sae_pipeline.cli.quickstart import label_model, writing
from sae_pipeline.cli.quickstart.request import Request
from sae_pipeline.config.loading import load_project
from sae_pipeline.errors import PipelineError
from testbed import tiny


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_text_to_a_report_and_a_second_run_does_nothing(command, tmp_path, gpt2, monkeypatch):
    tiny.write_texts(tmp_path / "text", range(12), size=600)
    monkeypatch.setattr(writing, "MOST_CACHED_BYTES", 1000)
    arguments = ["train", gpt2, "text", "--layers", "0,2", "--context", 32, "--latents", 32, "--k", 4, "--out", "run"]
    first = command(*arguments)
    assert "has 3 blocks, transformer.h.*" in first
    assert "Streaming: the model runs during training" in first
    assert first.endswith(f"compared in {tmp_path}/run/artifacts/reports/resid/index.html\n")
    assert yaml.safe_load((tmp_path / "run/sae.yaml").read_text())["datasets"]["data"]["path"] == "../text"
    second = command(*arguments)
    assert second.startswith("Everything is up to date.")
    assert first.endswith(second.partition("\n")[2])
    with pytest.raises(PipelineError, match="is another project"):
        command(*arguments, "--max-tokens", "1e5")


@pytest.mark.parametrize("kind", ["images", "chat"])
def test_the_kind_is_found(tmp_path, dino, kind):
    if kind == "images":
        tiny.write_images(tmp_path / "data", range(12))
        (tmp_path / "data/notes.txt").write_text("Pictures.")
    else:
        tiny.save_chat_model(tmp_path / "model")
        (tmp_path / "data").mkdir()
        (tmp_path / "data/a.json").write_text(json.dumps([{"messages": tiny.conversation(0)}]))
    request, said = (
        Request(str(dino if kind == "images" else tmp_path / "model"), str(tmp_path / "data")),
        [],
    )
    written = yaml.safe_load(writing.write_project(request, tmp_path / "run", "cpu", said.append).read_text())
    assert written["datasets"]["data"]["kind"] == kind
    assert written["activations"]["model"]["sites"] == {
        "resid": "encoder.layer.0" if kind == "images" else "transformer.h.0"
    }
    assert said[1].startswith("Caching")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent"], "cannot open .*absent"),
        (["text", "--layers", "7"], "has no layer 7. Choose from 0 to 2"),
        (["text", "--max-items", "7"], "max_items: unknown key"),
        (["text", "--latents", "2000000000"], "Lower `latents`"),
        (["other.csv"], "no column 'text'"),
        (["https://me:secret@127.0.0.1/a.txt"], "holds a password"),
    ],
)
def test_mistakes_write_nothing(command, tmp_path, gpt2, arguments, said):
    tiny.write_texts(tmp_path / "text", range(2))
    (tmp_path / "other.csv").write_text("id,body\n1,a")
    with pytest.raises(PipelineError, match=said):
        command("train", gpt2, *arguments, "--context", 32)
    assert sorted(os.listdir()) == ["other.csv", "text"]


def test_version(command):
    assert command("--version") == "sae-pipeline 0.1.0\n"


def test_transcoders_for_every_mlp(tmp_path, gpt2):
    tiny.write_texts(tmp_path / "text", range(4))
    request = Request(str(gpt2), str(tmp_path / "text"), context=32, transcoders=True)
    project = load_project(writing.write_project(request, tmp_path / "run", "cpu", lambda said: None))
    assert list(project.saes) == [f"mlp__layer{layer}" for layer in range(3)]
    sae, sites = project.saes["mlp__layer2"], project.activations["model"].sites
    assert (sae.architecture, sae.skip, sae.sites) == ("batchtopk", True, ["model/mlp_in_2", "model/mlp_out_2"])
    assert [(sites[name].module, sites[name].signal) for name in ("mlp_in_2", "mlp_out_2")] == [
        ("transformer.h.2.mlp", "input"),
        ("transformer.h.2.mlp", "output"),
    ]


def test_gemmas_transcoders_predict_what_follows_its_norm(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    size = len(tiny.save_tokenizer(tmp_path / "model"))
    config = transformers.Gemma2Config(vocab_size=size, num_key_value_heads=1, head_dim=8, **shape)
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path / "model")
    tiny.write_texts(tmp_path / "text", range(4))
    request = Request(str(tmp_path / "model"), str(tmp_path / "text"), layers="1", transcoders=True)
    project = load_project(writing.write_project(request, tmp_path / "run", "cpu", lambda said: None))
    assert project.activations["model"].sites["mlp_out"].module == "model.layers.1.post_feedforward_layernorm"


def test_one_flag_asks_for_an_instruction_model_where_a_gpu_has_room(tmp_path, gpt2, monkeypatch):
    tiny.write_texts(tmp_path / "text", range(4))
    chat_model = tmp_path / "chat"
    tiny.save_chat_model(chat_model)
    request = Request(str(gpt2), str(tmp_path / "text"), context=32, llm_labels=True)
    with pytest.raises(PipelineError, match="needs a GPU"):
        writing.write_project(request, tmp_path / "run", "cpu", print)
    monkeypatch.setattr(label_model, "candidates", lambda device: ["cuda:0"])
    monkeypatch.setattr(label_model, "LABEL_MODEL", str(chat_model))
    monkeypatch.setattr(label_model, "device_memory", lambda device: 4e9)
    with pytest.raises(PipelineError, match=r"cuda:0 has 4\.0 GB free"):
        writing.write_project(request, tmp_path / "run", "cpu", print)
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr(label_model, "device_memory", lambda device: 16e9)
    file = writing.write_project(request, tmp_path / "run", "cpu", print)
    assert load_project(file).saes["resid"].labels.model == str(chat_model)
    assert "--llm-labels" in file.read_text().splitlines()[0]
