import pytest
import torch

from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.training.normalizer import geometric_median
from testbed import tiny
from testbed.trainers import fvu, make_trainer, restore, run

ALL, DIRECTIONS = map(torch.from_numpy, tiny.planted_rows(36864))
TRAIN, VAL = ALL[:32768], ALL[32768:]
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def pca_fvu(components):
    centred = VAL - TRAIN.mean(0)
    basis = torch.linalg.svd(TRAIN - TRAIN.mean(0), full_matrices=False).Vh[:components]
    return float((centred - centred @ basis.T @ basis).square().sum() / (VAL - VAL.mean(0)).square().sum())


def by_the_formula(sae, x):
    """TopK, from the exported weights alone."""
    w_enc, b_enc, w_dec, b_dec = (each.double() for each in (sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec))
    mean, spread = (x.mean(1, keepdim=True), x.std(1, keepdim=True) + 1e-5) if sae.config.standardize else (0, 1)
    values, latents = (((x - mean) / spread - b_dec) @ w_enc + b_enc).relu().topk(sae.k)
    if cap := sae.config.soft_cap:
        values = cap * (values / cap).tanh()
    return ((values[..., None] * w_dec[latents]).sum(1) + b_dec) * spread + mean


@DEVICES
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_k_means_the_same_everywhere(architecture, device):
    sae = run(make_trainer(TRAIN, 300, device=device, architecture=architecture, latents=128, k=4), TRAIN).export()
    assert float((sae.encode(VAL) != 0).sum(1).float().mean()) == pytest.approx(4, rel=0.1)
    assert fvu(sae, VAL) < 0.7 * pca_fvu(4)


@pytest.mark.parametrize("architecture", ["jumprelu", "relu", "gated"])
def test_the_controller_itself_reaches_k_and_a_fixed_coefficient_is_left_alone(architecture):
    controlled = run(make_trainer(TRAIN, 400, architecture=architecture, latents=128, k=6), TRAIN, 300)
    controlled.metrics()
    assert run(controlled, TRAIN, 100).metrics()["l0"] == pytest.approx(6, rel=0.15)
    fixed = run(make_trainer(TRAIN, 100, architecture=architecture, latents=128, k=6, coefficient=0), TRAIN).metrics()
    assert fixed["coefficient"] == 0
    assert fixed["l0"] > 8


def test_planted_features_are_recovered():
    sae = run(make_trainer(TRAIN, 768, latents=96), TRAIN).export()
    assert (DIRECTIONS @ torch.nn.functional.normalize(sae.W_dec).T).amax(1).mean() > 0.98


@pytest.mark.parametrize(
    "settings",
    [
        {"b_dec_init": "mean", "schedule": "cosine"},
        {"b_dec_init": "zero", "loss": "normalized_mse"},
        {"mean_center": False, "target_norm": 0},
        {"target_norm": 1, "whiten": 0},
        {"standardize": True},
        {"soft_cap": 8},
        {"clip": 0.01},
        {"precision": "bfloat16"},
    ],
    ids=str,
)
def test_options_train_and_fold_into_raw_rows(settings):
    trainer = run(make_trainer(TRAIN, 200, **settings), TRAIN, 190)
    trainer.metrics()
    while_training, sae = run(trainer, TRAIN, 10).metrics()["fvu"], trainer.export()
    assert fvu(sae, VAL) < 0.5 * pca_fvu(3)
    if "standardize" not in settings:
        assert fvu(sae, VAL) == pytest.approx(while_training, rel=0.15)
    torch.testing.assert_close(sae(VAL).double(), by_the_formula(sae, VAL.double()), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(trainer.sae.W_dec.norm(dim=1), torch.ones(64))


@pytest.mark.parametrize("architecture", ["topk", "jumprelu"])
def test_the_rows_scale_changes_nothing_even_without_normalization(architecture):
    runs = (
        run(make_trainer(TRAIN * scale, 30, architecture=architecture, target_norm=0), TRAIN * scale)
        for scale in (1, 1024)
    )
    small, large = (trainer.export() for trainer in runs)
    assert fvu(large, VAL * 1024) == pytest.approx(fvu(small, VAL), rel=0.01)


def test_accumulating_equals_a_larger_batch():
    whole = run(make_trainer(TRAIN, 10, 128, aux_weight=0), TRAIN)
    halves = run(make_trainer(TRAIN, 10, 64, aux_weight=0, accumulate=2), TRAIN)
    torch.testing.assert_close(halves.sae.state_dict(), whole.sae.state_dict(), rtol=1e-3, atol=1e-4)


def test_clipping_scales_the_whole_gradient_to_the_cap():
    def first_gradient(**settings):
        trainer = run(make_trainer(TRAIN, **settings), TRAIN, 1)
        means = [mean.flatten() for name, mean in trainer.state().tensors.items() if name.startswith("mean.")]
        return torch.cat(means) / (1 - trainer.recipe.momentum)

    plain = first_gradient()
    assert 1e-2 < plain.norm() < 1e3
    clipped = first_gradient(clip=1e-3)
    assert 0.95e-3 < clipped.norm() <= 1e-3  # what would lengthen a decoder row is taken out after clipping
    torch.testing.assert_close(clipped / clipped.norm(), plain / plain.norm(), rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(first_gradient(clip=1e3), plain)


def test_dead_latents_are_revived():
    def dead_share(**settings):
        trainer = make_trainer(TRAIN, 400, dead_window=1024, **settings)
        trainer.sae.encoder.data[:24] *= 0.01
        return run(trainer, TRAIN).metrics()["dead_fraction"]

    assert dead_share() < 0.1 < 0.25 < dead_share(aux_weight=0)


@DEVICES
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_restored_trainer_continues_bit_for_bit(architecture, device):
    settings = {"architecture": architecture, "latents": 256, "dead_window": 128, "precision": "bfloat16"}
    whole, first, second = (make_trainer(TRAIN, 30, device=device, **settings) for _ in range(3))
    restore(second, run(first, TRAIN, 13))
    torch.testing.assert_close(
        run(second, TRAIN, 17).state().tensors, run(whole, TRAIN).state().tensors, rtol=0, atol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_ordinary_step_never_waits_for_the_gpu(architecture):
    trainer = run(
        make_trainer(TRAIN, device="cuda", architecture=architecture, latents=2048, dead_window=128), TRAIN, 20
    )
    batch = TRAIN[:128].cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.metrics()["dead_fraction"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replayed_steps_train_as_the_cpu_does(architecture):
    settings = {"architecture": architecture, "latents": 512, "dead_window": 256, "accumulate": 2, "clip": 1}
    on_cpu, on_gpu = (run(make_trainer(TRAIN, 24, device=device, **settings), TRAIN) for device in ("cpu", "cuda"))
    assert on_gpu.metrics() == pytest.approx(on_cpu.metrics(), rel=0.02, abs=0.01)


@pytest.mark.parametrize(
    ("points", "median"),
    [([[8], [10], [12]], [10]), ([[1e5], [1e5 + 1], [1e5 + 100]], [1e5 + 1]), ([[3, 3]] * 4, [3, 3])],
)
def test_geometric_median(points, median):
    assert geometric_median(torch.tensor(points, dtype=torch.float32)).tolist() == pytest.approx(median, abs=0.05)
