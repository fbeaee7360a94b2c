"""The labels that need no chat model."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import mannwhitneyu
from transformers import AutoModel, AutoProcessor, CLIPConfig, CLIPModel

from sae_pipeline import load_sae, open_activations, open_features
from sae_pipeline.analysis.labels import regions
from sae_pipeline.analysis.labels.samples import Label, Spots
from sae_pipeline.engine.runtime import Runtime
from testbed import tiny


def labels(bench):
    return pd.read_parquet(bench.store / "labels/s/labels.parquet")


def test_the_score_is_the_auroc_and_chance_is_unreliable():
    random, passed = np.random.default_rng(0), []
    trials = Spots(np.zeros(44), np.zeros(44), np.r_[np.ones(20), np.zeros(24)])
    for _ in range(300):
        fits = random.integers(0, 3, 44)
        judged, test = Label.judged("x", fits, trials), mannwhitneyu(fits[:20], fits[20:], False, "greater")
        assert judged.score == pytest.approx(test.statistic / 20 / 24)
        assert judged.reliable == (test.pvalue < 0.05 and judged.score >= 0.65)
        passed.append(judged.reliable)
    assert 0.01 < np.mean(passed) < 0.07
    assert Label.judged("x", np.ones(44), trials) == ("x", 0.5, False)
    assert Label.judged("x", np.arange(26), trials.only(slice(18, None))) == ("x", None, False)


def test_after_continuing_only_changed_features_are_labelled_again(text_bench, monkeypatch):
    monkeypatch.setattr(
        "sae_pipeline.dictionary.training.warm_start._FAMILIAR", 0
    )  # to a random model, no text is news
    text_bench.settings["saes"]["s"] |= {"on_new_data": "continue", "rows": 128 * 320}
    text_bench.build("labels")
    old, before = load_sae(text_bench.store / "saes/s").W_dec, labels(text_bench)
    for number in range(1, 5):
        (text_bench.root / f"text/digits{number}.txt").write_text(" ".join(str(1000 * number + n) for n in range(99)))
    text_bench.build("features")
    with pytest.warns(UserWarning, match="labels are of another version"):
        assert open_features(text_bench.store / "features/s")[0].label is None
    text_bench.build("labels")
    after, work = labels(text_bench), text_bench.manifest("labels/s")["work"]
    has_turned = (torch.cosine_similarity(old, load_sae(text_bench.store / "saes/s").W_dec) < 0.89).numpy()
    has_turned &= after.label.notna().to_numpy()
    assert 0 < has_turned.sum() <= work["computed"] < work["reused"]
    assert (after.label == before.label).sum() >= work["reused"]
    assert (after.label != before.label)[has_turned].mean() > 0.9


@torch.no_grad()
def embedded_words(folder, words):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder).tokenizer
    ids = tokenizer([f"a photo of {word}." for word in words], padding="max_length", max_length=32, return_tensors="pt")
    return torch.nn.functional.normalize(model.get_text_features(input_ids=ids["input_ids"]).pooler_output)


def test_directions_in_a_joint_space_are_named_by_the_models_own_text_tower(image_bench, siglip, monkeypatch):
    monkeypatch.setattr("sae_pipeline.config.labels.DEFAULT_CLIP", "/nowhere")
    words = ["kalo", "mine", "suta", "rivo", "pedu"]
    image_bench.settings["activations"]["vit"] |= {"model": siglip, "sites": {"late": "vision_model.head"}}
    image_bench.settings["saes"]["s"] |= {"latents": 8, "k": 2, "eval_items": 0, "labels": {"vocabulary": words}}
    image_bench.build("labels")
    unit, table = torch.nn.functional.normalize, labels(image_bench).dropna(subset="label")
    mean = open_activations(image_bench.store / "memmaps/vit/late").stats.mean
    best = (
        (unit(load_sae(image_bench.store / "saes/s").W_dec) + unit(mean, dim=0)) @ embedded_words(siglip, words).T
    ).argmax(1)
    assert len(table) > 2
    assert [label.split(", ")[0] for label in table.label] == [words[best[each]] for each in table.feature]


def test_other_models_features_are_named_by_their_pictures(image_bench, siglip, monkeypatch):
    tiny.write_images(image_bench.root / "images", range(24, 90))
    (image_bench.root / "words.txt").write_bytes("red\r\n\r\nblue \r\n".encode("utf-8-sig"))
    image_bench.settings["saes"]["s"]["labels"] = {"vocabulary": "words.txt"}
    image_bench.build("features")
    with monkeypatch.context() as offline:
        offline.setattr("sae_pipeline.config.labels.DEFAULT_CLIP", "/nowhere")
        assert "reports/s" in image_bench.build()
    assert "have no labels yet" in image_bench.manifest("labels/s")["warnings"][0]
    assert image_bench.build() == ["labels/s", "reports/s"]
    assert set(labels(image_bench).by.dropna()) == {str(siglip)}

    def colours(self, pictures):  # a tower that knows them
        return np.array([[np.asarray(Image.open(io.BytesIO(each))).mean((0, 1))[[0, 2]]] for each in pictures])

    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.words", lambda self, words: np.eye(2))
    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.pictures", colours)
    image_bench.materialize("labels/s", Runtime(force=True))
    pure = [each for each in open_features(image_bench.store / "features/s") if len(each.tokens) == 1 and each.score]
    assert len(pure) > 10
    assert np.mean([each.label == each.tokens[0] for each in pure]) > 0.9
    assert np.mean([each.score for each in pure]) > 0.7


@pytest.mark.parametrize("grid", [1, 2, 4, 7, 14, 16, 24, 37])
def test_a_patch_lies_in_or_beside_the_region_that_it_is_named_by(grid):
    patches = regions.patches_of_regions(grid)
    assert (patches.min(), patches.max()) == (0, grid * grid - 1)
    for patch in range(grid * grid):
        assert patch in patches[regions.region_at(patch, grid)] or grid < 14
        row, column = divmod(int(patches[regions.region_at(patch, grid)][0]), grid)
        assert max(abs(row - patch // grid), abs(column - patch % grid)) <= max(grid // 4, 1)


@torch.no_grad()
def test_a_regions_embedding_is_of_its_own_patches(siglip):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = CLIPModel(CLIPConfig(text_config=tower, vision_config=tower | {"image_size": 56, "patch_size": 8})).eval()
    pixels = torch.randn(1, 3, 56, 56).repeat(2, 1, 1, 1)
    pixels[1, :, 8:16, 24:32] += 3 * torch.randn(3, 8, 8)
    embedded = regions.embed_regions(clip, clip.get_image_features(pixels, output_hidden_states=True))
    changed = ((embedded[0] - embedded[1]).norm(dim=1) > 1e-4).nonzero()[:, 0].tolist()
    assert changed == [at for at, patches in enumerate(regions.patches_of_regions(7)) if 7 + 3 in patches]

    model = AutoModel.from_pretrained(siglip)
    output = model.get_image_features(torch.randn(1, 3, 32, 32), output_hidden_states=True)
    last_patch_alone = model.vision_model.head(output.last_hidden_state[:, -1:])
    torch.testing.assert_close(regions.embed_regions(model, output)[:, -1], last_patch_alone)


def test_a_patch_feature_is_named_after_its_hot_region_and_not_the_picture(image_bench, monkeypatch):
    """Every picture is mostly red, and has one blue patch."""
    random = np.random.default_rng(0)
    for number, path in enumerate([image_bench.root / f"spots/{number}.png" for number in range(60)]):
        pixels = random.integers(0, 30, (32, 32, 3), np.uint8) + np.array([200, 0, 0], np.uint8)
        top, left = 8 * (number % 4), 8 * (number // 4 % 4)
        pixels[top : top + 8, left : left + 8] = (0, 0, 220 - number)
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path)
    image_bench.settings["datasets"]["images"]["path"] = "spots"
    image_bench.settings["activations"] = {"raw": {"dataset": "images", "model": "pixels", "patch_size": 8}}
    sae = {"data": "raw/patches", "latents": 8, "k": 1, "labels": {"vocabulary": ["red", "blue"]}}
    image_bench.settings["saes"]["s"] |= sae

    def colours(self, pictures):
        patches = np.array([Image.open(io.BytesIO(each)).resize((4, 4), Image.Resampling.BOX) for each in pictures])
        patches = patches.reshape(-1, 16, 3)[..., [0, 2]].astype(float)
        return np.concatenate([patches.mean(1, keepdims=True), patches[:, regions.patches_of_regions(4)[:, 0]]], 1)

    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.words", lambda self, words: np.eye(2))
    monkeypatch.setattr("sae_pipeline.analysis.labels.pictures.Towers.pictures", colours)
    image_bench.build("labels")
    hot_colours = {}
    for feature in open_features(image_bench.store / "features/s"):
        spots = [each.image.getpixel((each.position % 4 * 8, each.position // 4 * 8)) for each in feature.examples[:12]]
        if len(spots) == 12 and len({red > blue for red, _, blue in spots}) == 1:
            hot_colours[feature.number, feature.label] = "red" if spots[0][0] > spots[0][2] else "blue"
    assert "blue" in hot_colours.values()
    assert [label for _, label in hot_colours] == list(hot_colours.values())
