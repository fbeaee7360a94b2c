"""Rows are what the embedding model gives for a whole record, and `codes` agrees with them."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from sae_pipeline import load_sae, open_activations
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.studies.conftest import SAE, set_up_sheet
from testbed import tiny


def by_record(bench):
    rows = open_activations(bench.store / "memmaps/m/pooled", "all")
    return rows[np.argsort([rows.origin(at).record for at in range(len(rows))])]


@pytest.mark.parametrize(
    ("pooling", "prompt", "take"),
    [
        ({}, None, lambda hidden: hidden.mean(0)),
        ({"pooling_mode_cls_token": True}, "kalo mine: ", lambda hidden: hidden[0]),
        ({"pooling_mode": "lasttoken"}, None, lambda hidden: hidden[-1]),
        ({"pooling_mode": "mean", "include_prompt": False}, "kalo mine: ", lambda hidden: hidden[4:].mean(0)),
    ],
)
@torch.no_grad()
def test_rows_are_pooled_as_the_model_says(bench, pooling, prompt, take):
    folder = tiny.as_sentence_embedder(tiny.save_embedder(bench.root / "model", 1), 40, prompt, **pooling)
    rows = tiny.reviews(40)
    words = tiny.prose(0).replace(".", "").split()
    rows[0]["text"], rows[1]["text"] = " ".join(words[:30]), " ".join(words[:90])
    set_up_sheet(bench, folder, rows)
    bench.settings["datasets"]["data"]["context"] = 8
    bench.settings["activations"]["m"]["dtype"] = "float32"
    bench.settings["saes"]["s"] |= {"rows": 2048, "architecture": "relu"}  # whose codes have no jumps
    bench.build("evals")
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def pooled(text):
        return take(model(**tokenizer((prompt or "") + text, return_tensors="pt")).last_hidden_state[0])

    expected = [pooled(row["text"]) for row in rows]
    expected[1] = sum(pooled(" ".join(words[start : start + 30])) for start in (0, 30, 60))
    expected = torch.nn.functional.normalize(torch.stack(expected))
    torch.testing.assert_close(by_record(bench), expected, atol=1e-5, rtol=1e-4)

    sae = load_sae(bench.store / "saes/s")
    with sae.attach() as probe:
        column = pd.Series([row["text"] for row in rows], index=range(100, 140))
        torch.testing.assert_close(probe.codes(column)[:, 0], sae.encode(expected), atol=1e-3, rtol=1e-3)
        with pytest.raises(ConfigError, match="Entry 1 of the column is nan"):
            probe.codes(pd.Series(["kalo", np.nan]))


@torch.no_grad()
def test_a_spliced_embedding_points_along_the_reconstruction(bench, sentence_model):
    set_up_sheet(bench, sentence_model, tiny.reviews(60)).settings["saes"]["s"]["rows"] = 2048
    bench.build("saes")
    sae = load_sae(bench.store / "saes/s")
    with sae.attach() as probe:
        mean = probe.run("kalo whale mine")[0].mean(0, keepdim=True)
        probe.splice()
        spliced = probe.run("kalo whale mine")[0].mean(0, keepdim=True)
    torch.testing.assert_close(spliced, mean.norm() * sae(mean / mean.norm()), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_prompts_last_space_joins_the_first_word(bench):
    folder = tiny.as_sentence_embedder(tiny.save_gpt2(bench.root / "model"), 64, "kalo ", pooling_mode="lasttoken")
    rows = [{"text": row["text"].lower()} for row in tiny.reviews(30)]
    set_up_sheet(bench, folder, rows).settings["activations"]["m"] |= {"sites": {"pooled": "ln_f"}, "prompt": "mine "}
    bench.build("memmaps")
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    last = [model(**tokenizer("mine " + row["text"], return_tensors="pt")).last_hidden_state[0, -1] for row in rows]
    torch.testing.assert_close(by_record(bench), torch.nn.functional.normalize(torch.stack(last)), atol=2e-3, rtol=2e-3)


def test_what_cannot_be_pooled_is_refused(bench, gpt2):
    folder = tiny.as_sentence_embedder(tiny.save_embedder(bench.root / "model", 1), pooling_mode="max")
    with pytest.raises(ConfigError, match="pools by max"):
        set_up_sheet(bench, folder, tiny.reviews(30)).build("shards")
    bench.settings["activations"]["m"] |= {"model": gpt2, "sites": {"pooled": "ln_f"}, "prompt": "kalo "}
    with pytest.raises(ConfigError, match=r"m\.prompt: .* no sentence-transformers model"):
        bench.build("shards")


def test_a_file_is_one_row_unless_it_is_a_book(bench, gpt2):
    tiny.write_texts(bench.root / "data", range(6), size=20_000)
    tiny.write_texts(bench.root / "data", [9], size=150_000)
    harvest = {"dataset": "d", "model": gpt2, "positions": "pooled", "sites": {"x": "transformer.h.0"}}
    bench.settings = {
        "datasets": {"d": {"kind": "text", "path": "data", "context": 64, "val_fraction": 0}},
        "activations": {"m": harvest},
    }
    bench.build()
    rows = open_activations(bench.store / "memmaps/m/x")
    paths = [rows.origin(at).path for at in range(len(rows))]
    assert len(paths) - 6 == paths.count("text009.txt") > 3


@torch.no_grad()
def test_codes_of_a_long_text_are_those_of_its_windows(text_bench):
    text_bench.settings["saes"]["s"] = {"data": "lm/resid", **SAE, "rows": 2048}
    text_bench.build("saes")
    with load_sae(text_bench.store / "saes/s").attach() as probe:
        text = tiny.prose(50, 900)
        start, *ids = probe.token_ids(text)[0].tolist()
        windows = [probe.codes([start, *ids[at : at + 31]])[0, 1:] for at in range(0, len(ids), 31)]
        codes = probe.codes(np.array([text, "kalo"]))
        assert codes.shape == (2, 1 + len(ids), 64)
        torch.testing.assert_close(codes[0, 1:], torch.cat(windows), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(probe.largest_codes([text, "kalo"]), codes.amax(1), atol=1e-4, rtol=1e-4)
