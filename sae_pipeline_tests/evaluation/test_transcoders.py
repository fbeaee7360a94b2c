"""Transcoders on a model's MLPs, against plain hooks on that model."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from sae_pipeline import load_sae, open_activations, open_dataset, open_features
from sae_pipeline.cli import app
from sae_pipeline.errors import ConfigError
from testbed import tiny
from testbed.workbench import Workbench

SAE = {"latents": 64, "k": 4, "rows": 8192, "batch_size": 128, "report_rows": 512}
MLPS = {"data": "lm/x", "target": "lm/y", "skip": True, "architecture": "batchtopk", **SAE}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory, gpt2):
    bench = Workbench(tmp_path_factory.mktemp("transcoders"))
    tiny.write_texts(bench.root / "text", range(12), size=1500)
    sites = {"x": {"module": "h.*.mlp", "signal": "input"}, "y": "h.*.mlp", "neurons": "h.1.mlp.act"}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "context": 32, "val_fraction": 0.2}},
        "activations": {"lm": {"dataset": "text", "model": gpt2, "layers": "0-2", "sites": sites, "dtype": "float32"}},
        "saes": {
            "mlp": MLPS | {"eval_items": 999},
            "wide": {"data": "lm/x_1", "target": "lm/neurons", "eval_items": 4, **SAE},
            "topk": {"data": "lm/x_1", "target": "lm/y_1", "skip": True, "eval_items": 0, **SAE},
        },
    }
    bench.build()
    return bench


@pytest.fixture
def model(gpt2):
    return AutoModelForCausalLM.from_pretrained(gpt2).eval().requires_grad_(False)


def metrics(bench, name):
    return json.loads((bench.store / "evals" / name / "metrics.json").read_text())


def layer(bench, number):
    return load_sae(bench.store / f"saes/mlp__layer{number}")


def stand_in(model, number, change):
    """`change` gets the MLP's input and output, from position 1 on."""

    def hook(_, inputs, output):
        return torch.cat([output[:, :1], change(inputs[0][:, 1:], output[:, 1:])], 1)

    return model.transformer.h[number].mlp.register_forward_hook(hook)


def cross_entropy(bench, model):
    windows = [torch.as_tensor(each)[None].long() for each in open_dataset(bench.store / "datasets/text", "val")]
    losses = [
        torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none") for ids in windows
    ]
    return float(torch.cat(losses).mean())


@pytest.mark.parametrize(("name", "target"), [("mlp__layer1", "y_1"), ("wide", "neurons")])
def test_fvu_is_of_the_target_beside_the_best_linear_map(built, name, target):
    (x, y), (new_x, new_y) = (
        [open_activations(built.store / "memmaps/lm" / site, split)[:].double().numpy() for site in ("x_1", target)]
        for split in ("train", "val")
    )
    solution, variance = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y, rcond=1e-5)[0], new_y.var(0).sum() * len(new_y)
    found, predicted = metrics(built, name), load_sae(built.store / "saes" / name)(new_x).numpy()
    assert found["fvu"] == pytest.approx(np.square(predicted - new_y).sum() / variance, rel=1e-4)
    assert found["linear_fvu"] == pytest.approx(
        np.square(new_x @ solution[:-1] + solution[-1] - new_y).sum() / variance, rel=1e-3
    )
    assert built.checks(f"saes/{name}")["beats_linear_map"][0] == (found["fvu"] < found["linear_fvu"])


def test_the_prediction_is_spliced_for_one_layer_and_for_all(built, model):
    with stand_in(model, 1, lambda x, y: layer(built, 1)(x)):
        assert metrics(built, "mlp__layer1")["ce_spliced"] == pytest.approx(cross_entropy(built, model), abs=1e-4)
    (together,), clean = metrics(built, "mlp")["all_layers"], cross_entropy(built, model)
    means = [open_activations(built.store / f"memmaps/lm/y_{number}").stats.mean for number in range(3)]
    for key, changes in (
        ("ce_spliced", [lambda x, y, number=number: layer(built, number)(x) for number in range(3)]),
        ("ce_ablated", [lambda x, y, mean=mean: mean.expand_as(y) for mean in means]),
    ):
        with stand_in(model, 0, changes[0]), stand_in(model, 1, changes[1]), stand_in(model, 2, changes[2]):
            assert together[key] == pytest.approx(cross_entropy(built, model), abs=1e-4)
        assert abs(together[key] - clean) > 1e-3
    assert (together["layers"], together["ce_clean"]) == ([0, 1, 2], pytest.approx(clean, abs=1e-4))
    assert f"<b>{together['ce_spliced']:.2f}</b> nats" in (built.store / "reports/mlp/index.html").read_text()


def test_attach_reads_the_input_and_edits_the_target(built, model):
    sae, seen = layer(built, 1), []
    with sae.attach(model) as probe:
        ids = probe.token_ids(tiny.prose(50, 1)[:40])
        with stand_in(model, 1, lambda x, y: (seen.append(x), y)[1]):
            clean = model(ids).logits
        codes = sae.encode(seen[0])
        torch.testing.assert_close(probe.codes(ids)[:, 1:], codes)
        number, found = int(codes[0, -1].argmax()), []
        for edit in (probe.splice, lambda: probe.ablate(number), lambda: probe.steer(number, 3.0)):
            edit()
            found.append(model(ids).logits)
            probe.reset()
        effects = probe.attribute(ids[0], 5, exact=999)
    row = sae.W_dec[number]
    changes = (lambda x, y: sae(x), lambda x, y: y - codes[..., number, None] * row, lambda x, y: y + 3 * row)
    for logits, change in zip(found, changes, strict=True):
        with stand_in(model, 1, change):
            torch.testing.assert_close(logits, model(ids).logits, rtol=1e-4, atol=1e-4)
        assert not torch.allclose(logits, clean, atol=1e-3)
    last = torch.eye(codes.shape[1])[-1, :, None]
    with stand_in(model, 1, lambda x, y: y - last * codes[0, -1, number] * row):
        assert effects[-1, number] == pytest.approx(float((clean - model(ids).logits)[0, -1, 5]), abs=1e-4)


def test_a_target_before_the_input_cannot_be_edited(built, model):
    with layer(built, 1).attach(model, module="h.2.mlp", signal="input", target="h.0.mlp") as probe:
        probe.splice()
        with pytest.raises(ConfigError, match=r"reaches h.0.mlp before h.2.mlp"):
            probe.run("kalo mine")


def test_features_promote_what_their_decoder_writes(built, model):
    feature = next(each for each in open_features(built.store / "features/mlp__layer2") if each.max)
    direction = layer(built, 2).W_dec[feature.number]
    logits = model.lm_head.weight @ ((direction - direction.mean()) * model.transformer.ln_f.weight) / direction.norm()
    assert max(feature.promotes.values()) == pytest.approx(float((logits - logits.mean()).max()), abs=0.02)
    assert not open_features(built.store / "features/wide")[0].promotes


def test_one_from_elsewhere_is_judged_and_attached(built, model, tmp_path):
    command("export", "topk", tmp_path / "run/h.1.mlp", "--format", "sparsify", "-p", built.file)
    theirs, ours = load_sae(tmp_path / "run/h.1.mlp"), load_sae(built.store / "saes/topk")
    outputs = []
    for sae in (ours, theirs):
        with sae.attach(model) as probe:
            probe.splice()
            outputs.append(probe.run("kalo mine suta"))
    torch.testing.assert_close(*outputs)

    bench = Workbench(tmp_path / "project")
    shutil.copytree(built.root / "text", bench.root / "text")
    sae = {"checkpoint": tmp_path / "run/h.1.mlp", "data": "lm/x_1", "eval_items": 2}
    bench.settings = built.settings | {"saes": {"s": sae}}
    with pytest.raises(ConfigError, match=r"it is a transcoder from width 32 to 32, .* Set `data` and `target`"):
        bench.build("saes")
    sae["target"] = "lm/y_1"
    bench.build("evals")
    assert metrics(bench, "s")["fvu"] == pytest.approx(metrics(built, "topk")["fvu"], rel=1e-4)


def test_compare_and_encode(built, tmp_path):
    said = command("compare", "mlp__layer1", "topk", "-p", built.file, "--out", tmp_path / "pair")
    assert f"topk: FVU {metrics(built, 'topk')['fvu']:.3f}" in said
    command("encode", built.store / "saes/wide", built.store / "memmaps/lm/x_1", tmp_path / "c", "--format", "msae")
    x, (output,) = open_activations(built.store / "memmaps/lm/x_1", "all")[:], tmp_path.glob("c_output_*_128.npy")
    assert np.allclose(
        np.fromfile(output, np.float32).reshape(-1, 128), load_sae(built.store / "saes/wide")(x), atol=1e-4
    )


def test_the_circuit_tracer_format(built, tmp_path, gpt2):
    """As its loader reads it: a threshold with no ReLU, no bias taken from the input, and no other tensor."""
    command("export", "mlp", tmp_path / "set", "--format", "circuit-tracer", "-p", built.file)
    assert sorted(path.name for path in (tmp_path / "set").iterdir()) == [
        "config.yaml",
        "features",
        *(f"layer_{n}.safetensors" for n in range(3)),
    ]
    assert yaml.safe_load((tmp_path / "set/config.yaml").read_text()) == {
        "model_kind": "transcoder_set",
        "model_name": str(gpt2),
        "feature_input_hook": "mlp.hook_in",
        "feature_output_hook": "hook_mlp_out",
    }
    for number in range(3):
        t, x = (
            load_file(tmp_path / f"set/layer_{number}.safetensors"),
            open_activations(built.store / f"memmaps/lm/x_{number}")[:200],
        )
        assert t.keys() == {"W_enc", "W_dec", "b_enc", "b_dec", "activation_function.threshold", "W_skip"}
        pre = x @ t["W_enc"].T + t["b_enc"]
        predicted = (pre * (pre > t["activation_function.threshold"])) @ t["W_dec"] + t["b_dec"] + x @ t["W_skip"].T
        torch.testing.assert_close(predicted, layer(built, number)(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(ConfigError, match="exists already"):
        command("export", "mlp", tmp_path / "set", "--format", "circuit-tracer", "-p", built.file)


def changed_copy(built, folder, number, change):
    shutil.copytree(built.store / f"saes/mlp__layer{number}", folder, ignore=shutil.ignore_patterns("manifest.json"))
    description = json.loads((folder / "cfg.json").read_text())
    change(description["metadata"]["sae_pipeline"])
    (folder / "cfg.json").chmod(0o644)
    (folder / "cfg.json").write_text(json.dumps(description))


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("topk", "topk has `architecture: topk`, which circuit-tracer would take for a ReLU"),
        ("mlp__layer[02]", "no transcoder for layer 1, .* Set `layers: 0-2`"),
        ("mlp__layer[01]", "no transcoder for layer 2"),
        ("nothing", "names no SAE"),
        (lambda record: record["sources"]["lm/y_1"]["site"].update(module="h.1.attn"), r"to transformer.h.\*.mlp"),
        (lambda record: record["sources"]["lm/x_1"]["policy"].update(positions="pooled"), "`positions: tokens`"),
        (lambda record: [each.update(identity="0") for each in record["sources"].values()], "differ in their model"),
        (lambda record: None, "both for layer 1"),
    ],
)
def test_what_circuit_tracer_would_get_wrong_is_refused(built, tmp_path, given, said):
    if callable(given):
        for number in (0, 1, 2) if "both" in said else (0, 2):
            changed_copy(built, tmp_path / f"all/{number}", number, lambda record: None)
        changed_copy(built, tmp_path / "all/changed", 1, given)
    with pytest.raises(ConfigError, match=said):
        command(
            "export",
            tmp_path / "all" if callable(given) else given,
            tmp_path / "set",
            "--format",
            "circuit-tracer",
            "-p",
            built.file,
        )
    assert {path.name for path in tmp_path.iterdir()} <= {"all"}
