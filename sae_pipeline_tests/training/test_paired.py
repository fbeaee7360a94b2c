"""The one training step, for transcoders and crosscoders."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from sae_pipeline import load_sae, open_features
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.batch import Sparsity
from sae_pipeline.dictionary.formats.checkpoint import read_sae, save_sae
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.dictionary.training.warm_start import WarmStart
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.errors import ConfigError, TrainingError
from testbed import tiny
from testbed.trainers import make_trainer, run

X, Y = map(torch.from_numpy, tiny.planted_map(20480))
PAIR = torch.from_numpy(tiny.planted_pair(20480)[0])
FAMILIES = {
    "transcoder": (torch.cat([X, Y], 1), Wiring.transcoder(32, 20), {}),
    "skip": (torch.cat([X, Y], 1), Wiring.transcoder(32, 20), {"skip": True}),
    "crosscoder": (PAIR.flatten(1), Wiring.crosscoder((32, 32)), {}),
}
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def fvu(predicted, targets):
    return float((predicted - targets).square().sum() / (targets - targets.mean(0)).square().sum())


@DEVICES
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("skip", [None, True])
def test_every_architecture_beats_the_best_linear_map(architecture, skip, device, tmp_path):
    rows, wiring, _ = FAMILIES["skip"]
    trainer = make_trainer(
        rows[:16384], 400, device=device, wiring=wiring, architecture=architecture, skip=skip, k=6, latents=128
    )
    save_sae(run(trainer, rows[:16384]).export(), tmp_path)
    ones = np.c_[X.double(), np.ones(len(X))]
    linear = torch.from_numpy(ones[16384:] @ np.linalg.lstsq(ones[:16384], Y[:16384].double().numpy())[0])
    assert fvu(load_sae(tmp_path)(X[16384:]), Y[16384:]) < (0.6 if skip else 1) * fvu(linear, Y[16384:])


@DEVICES
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings", [{}, {"whiten": 0, "mean_center": False, "target_norm": 2, "loss": "normalized_mse"}]
)
def test_the_checkpoint_computes_on_raw_rows_what_training_did(family, settings, device, tmp_path):
    rows, wiring, own = FAMILIES[family]
    trainer = run(make_trainer(rows, 30, device=device, wiring=wiring, nested_dropout=0, **own, **settings), rows)
    save_sae(trainer.export(), tmp_path)
    sae = read_sae(tmp_path, tmp_path).requires_grad_(False)
    batch, _ = trainer.batches.make(rows[:128].to(device), Sparsity(torch.zeros(())))
    loss, x = trainer.sae.loss(batch), rows[:128, wiring.inputs]
    pre = (x - sae.b_dec if wiring.reconstructs else x).double() @ sae.W_enc.double() + sae.b_enc
    codes = pre.relu() * (pre >= pre.topk(3).values[:, -1:])
    predicted = codes @ sae.W_dec.double() + sae.b_dec + (x @ sae.W_skip.T if own else 0)
    residual = (predicted - rows[:128, wiring.targets]) * trainer.batches.normalizer.scale[wiring.targets].cpu()
    close = {"rtol": 1e-3, "atol": 1e-3, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(loss.codes.dense(), codes, **close)
    torch.testing.assert_close(loss.residual, residual, **close)
    torch.testing.assert_close(sae(wiring.shaped(x)), wiring.shaped(predicted), **close)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_warm_start_begins_where_the_checkpoint_ended(family):
    rows, wiring, own = FAMILIES[family]
    first = run(make_trainer(rows, 30, wiring=wiring, **own), rows).export().requires_grad_(False)
    start = WarmStart.from_other(first, Training(latents=64, k=3, **own), wiring, rows)
    second, x = (
        make_trainer(1.5 * rows + 1, wiring=wiring, start=start, **own).export(),
        wiring.shaped(rows[:256, wiring.inputs]),
    )
    assert fvu(second(x).detach(), first(x)) < 1e-6
    with pytest.raises(ConfigError, match=r"`init_from` is a .*, and this is an SAE of width 32"):
        WarmStart.from_other(first, Training(**own), Wiring.sae(32), rows[:, :32])


def test_outliers_in_the_target_cost_a_transcoder_little():
    rows, wiring, _ = FAMILIES["skip"]
    wild = rows[:16384].clone()
    wild[::300, 32:] = 300 * torch.randn(len(wild[::300]), 20, generator=torch.Generator().manual_seed(0))

    def error(each, seed):
        trainer = run(make_trainer(each, 300, wiring=wiring, skip=True, k=6, seed=seed), each)
        return fvu(trainer.export()(X[16384:]).detach(), Y[16384:])

    # The ratio of one seed runs from 0.9 to 1.3.
    clean, spoiled = (np.mean([error(each, seed) for seed in range(6)]) for each in (rows[:16384], wild))
    assert spoiled < 1.2 * clean


def test_what_each_family_takes_and_refuses(tmp_path):
    crosscoder, skip = (
        make_trainer(rows, wiring=wiring, **own).export()
        for rows, wiring, own in map(FAMILIES.get, ("crosscoder", "skip"))
    )
    codes = crosscoder.encode(PAIR[:6].view(2, 3, 2, 32))
    assert (codes.shape, crosscoder.decode(codes).shape) == ((2, 3, 64), (2, 3, 2, 32))
    save_sae(crosscoder, tmp_path)
    for call, said in (
        (lambda: crosscoder.encode(PAIR[:6].flatten(1)), r"takes \[..., 2, 32\], not the shape \[6, 64\]"),
        (crosscoder.attach, "Save it, and load it"),
        (load_sae(tmp_path).attach, "cannot be attached"),
        (lambda: skip.decode(skip.encode(X[:2])), r"decode\(codes, like=x\)"),
    ):
        with pytest.raises(ConfigError, match=said):
            call()


def with_sources(bench, first, second, **sae):
    np.save(bench.root / "a.npy", first)
    np.save(bench.root / "b.npy", second)
    sae = {"crosscode": ["rows/a", "rows/b"], "latents": 96, "k": 3, "batch_size": 256, "rows": 256 * 600} | sae
    bench.settings = {"activations": {"rows": {"arrays": {"a": "a.npy", "b": "b.npy"}}}, "saes": {"s": sae}}
    bench.build("features")
    return load_sae(bench.store / "saes/s"), open_features(bench.store / "features/s")


def test_planted_features_go_to_their_own_source(bench):
    rows, directions, owners = tiny.planted_pair(32768)
    sae, features = with_sources(bench, rows[:, 0], rows[:, 1])
    decoder = sae.W_dec.view(-1, 2, 32) * sae.source_scales[:, None]
    strongest = normalize(decoder[torch.arange(96), decoder.norm(dim=2).argmax(1)])
    cosines, planted = (strongest @ torch.from_numpy(directions).T).max(1)
    called = {(int(planted[at]), each.owner) for at, each in enumerate(features) if each.owner and cosines[at] > 0.9}
    assert called == {(at, ["rows/a", "rows/b"][owner]) for at, owner in enumerate(owners) if owner >= 0}
    assert bench.manifest("features/s")["details"]["own_features"].keys() == {"rows/a", "rows/b"}
    assert all((each.relative_norm > 0.9) == (each.owner == "rows/b") for each in features if each.owner)


def test_nothing_is_either_sources_own_when_they_are_the_same(bench):
    rows = tiny.planted_rows(16384)[0]
    _, features = with_sources(bench, rows, 30 * rows - 4, rows=256 * 200)
    assert {each.owner for each in features} == {None}
    assert all(abs(each.relative_norm - 0.5) < 0.1 for each in features)


def test_sources_of_unlike_widths_are_refused(bench):
    with pytest.raises(
        ConfigError, match=r"saes.s: `crosscode` needs sites of one width, and rows/a has 32, rows/b has 20"
    ):
        with_sources(bench, X[:512], Y[:512])


@pytest.mark.parametrize("cache", [True, False])
def test_both_families_resume_to_the_same_bytes_whoever_shares_their_pass(
    text_bench, gpt2, tmp_path, monkeypatch, cache
):
    shared = {"latents": 32, "k": 4, "rows": 6000, "batch_size": 200}
    sites = {"x": {"module": "h.1.mlp", "signal": "input"}, "y": "h.1.mlp"}
    keys = {"dataset": "text", "sites": sites} | (
        {} if cache else {"cache": False, "sample_rows": 512, "round_rows": 1024}
    )
    models = {"lm": gpt2, "other": tiny.save_gpt2(tmp_path / "other", seed=1)}
    text_bench.settings["activations"] = {name: keys | {"model": model} for name, model in models.items()}
    saes = {
        "t": {"data": "lm/x", "target": "lm/y", "skip": True, "architecture": "jumprelu", **shared},
        "c": {"crosscode": ["other/y", "lm/y"], **shared},
    }
    clean = {}
    for name, sae in saes.items():
        text_bench.settings["saes"] = {name: sae}
        text_bench.build("saes")
        clean[name] = (text_bench.store / "saes" / name / "sae_weights.safetensors").read_bytes()
    shutil.rmtree(text_bench.store)
    text_bench.settings["saes"], step = saes, Trainer.step
    for _ in saes:
        with monkeypatch.context() as patch:
            left = iter(range(19))

            def stopping(self, batches, left=left):
                if next(left, None) is None:
                    raise KeyboardInterrupt
                step(self, batches)

            patch.setattr(Trainer, "step", stopping)
            with pytest.raises(KeyboardInterrupt):
                text_bench.build("saes")
    text_bench.build("saes")
    for name in saes:
        assert (text_bench.store / "saes" / name / "sae_weights.safetensors").read_bytes() == clean[name]
        assert text_bench.manifest(f"saes/{name}")["details"]["training"]["resumed_from_step"] > 0


def test_a_transcoder_continues_under_its_numbers(bench, caplog):
    sae = {
        "data": "a/x",
        "target": "a/y",
        "skip": True,
        "latents": 64,
        "k": 4,
        "rows": 40_000,
        "on_new_data": "continue",
    }
    bench.settings = {"activations": {"a": {"arrays": {"x": "x.npy", "y": "y.npy"}}}, "saes": {"s": sae}}
    versions = []
    for count in (16384, 17408):
        np.save(bench.root / "x.npy", X[:count])
        np.save(bench.root / "y.npy", Y[:count])
        bench.build("saes")
        versions.append(load_sae(bench.store / "saes/s"))
    assert versions[1].metadata["lineage"]["new_fraction"] == pytest.approx(1 / 17, abs=0.02)
    assert torch.cosine_similarity(*(each.W_dec for each in versions)).min() > 0.9
    before, after = (fvu(each(X[18000:]), Y[18000:]) for each in versions)
    assert after < 1.03 * before

    np.save(bench.root / "y.npy", -Y[:17408])
    with caplog.at_level("INFO", "sae_pipeline"), pytest.raises(TrainingError, match="so that one stays"):
        bench.build("saes")
    assert "100.0% of the rows are new to it" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_train_as_the_cpu_does(family):
    rows, wiring, own = FAMILIES[family]
    settings = {"wiring": wiring, "architecture": "batchtopk", "latents": 512, "dead_window": 256, **own}
    on_cpu, on_gpu = (run(make_trainer(rows, 24, device=device, **settings), rows) for device in ("cpu", "cuda"))
    assert on_gpu.metrics() == pytest.approx(on_cpu.metrics(), rel=0.02, abs=0.01)
