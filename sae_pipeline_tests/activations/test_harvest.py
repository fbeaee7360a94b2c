import io
import shutil

import numpy as np
import pytest
import torch
import webdataset
from transformers import AutoModel, AutoModelForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from sae_pipeline import open_dataset
from sae_pipeline.activations.harvest import build as harvest
from sae_pipeline.errors import ConfigError, DataError, StoreError
from sae_pipeline.models import batcher, precision
from sae_pipeline_tests.activations.references import assert_rows_equal, origins, signals, stored
from testbed import tiny

SIGNALS = ("output", "input", "diff")


def test_text_rows_equal_a_plain_forward_pass(bench, lm, gpt2):
    lm |= {"dtype": "float32", "sites": {name: {"module": "transformer.h.1", "signal": name} for name in SIGNALS}}
    lm["sites"]["attention"] = "h.0.attn"
    bench.build("memmaps")
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    cases = [(name, model.transformer.h[1], name) for name in SIGNALS]
    for site, module, signal in [*cases, ("attention", model.transformer.h[0].attn, "output")]:
        for split in ("train", "val") if site == "output" else ("val",):

            def expected(ids, module=module, signal=signal):
                return signals(module, lambda: model(ids[None]))[signal][0]

            positions = assert_rows_equal(bench, f"lm/{site}", "text", expected, split)
            windows = open_dataset(bench.store / "datasets/text", split)
            assert positions == {item: list(range(1, len(windows[item]))) for item in range(len(windows))}
    assert origins(stored(bench, "lm/diff", "val")) == origins(stored(bench, "lm/attention", "val"))


def test_image_rows_equal_a_plain_forward_pass_with_the_models_own_normalization(image_bench, dino):
    sites = {name: {"module": "encoder.layer.1", "signal": name} for name in SIGNALS}
    image_bench.settings["activations"]["vit"] |= {"dtype": "float32", "sites": sites}
    image_bench.settings |= {"saes": {}}
    image_bench.build("memmaps")
    model = AutoModel.from_pretrained(dino)
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]])[..., None, None]
    for name in SIGNALS:

        def expected(image, name=name):
            return signals(model.encoder.layer[1], lambda: model((image[32][None] / 255 - mean) / std))[name][0]

        positions = assert_rows_equal(image_bench, f"vit/{name}", "images", expected)
        assert all(each == list(range(1, 17)) for each in positions.values())
    assert {place.label for place in origins(stored(image_bench, "vit/diff"))} == {"red", "blue"}


def test_the_pass_stops_after_the_last_site(bench, lm, monkeypatch):
    layers, forward = set(), GPT2Block.forward

    def noting(block, *args, **kwargs):
        layers.add(block.attn.layer_idx)
        return forward(block, *args, **kwargs)

    monkeypatch.setattr(GPT2Block, "forward", noting)
    lm["sites"] = {"early": "transformer.h.0", "late": {"module": "transformer.h.2", "signal": "input"}}
    bench.build("shards")
    assert layers == {0, 1}


def test_no_window_past_max_rows_goes_through_the_model(bench, lm, monkeypatch):
    windows, capture = [], batcher.capture
    monkeypatch.setattr(batcher, "capture", lambda *args: windows.append(len(args[2])) or capture(*args))
    lm["max_rows"] = 200
    bench.build("memmaps")
    used = [{place.item for place in origins(stored(bench, "lm/resid", split))} for split in ("train", "val")]
    assert sum(windows) == sum(map(len, used))


@pytest.mark.parametrize("keep", [[], ["first"], ["special"], ["first", "special", "padding"]])
def test_first_special_and_padding_tokens_are_rows_only_on_request(bench, lm, keep):
    (bench.root / "text/marked.txt").write_text("kalo<|endoftext|>mine")
    bench.settings["datasets"]["text"]["val_fraction"] = 0
    lm["keep"] = keep
    bench.build("memmaps")
    wanted, specials = [], 0
    windows = open_dataset(bench.store / "datasets/text")
    for item in range(len(windows)):
        ids = windows[item].tolist()
        kinds = ["first", *("special" if token == 0 else "plain" for token in ids[1:]), *["padding"] * (32 - len(ids))]
        wanted += [(item, position) for position, kind in enumerate(kinds) if kind in ["plain", *keep]]
        specials += kinds.count("special")
    assert specials == 1
    assert [(place.item, place.position) for place in origins(stored(bench, "lm/resid"))] == wanted


def test_statistics_equal_numpys_in_float64_for_every_dtype(bench, lm):
    bench.settings["activations"] = {dtype: lm | {"dtype": dtype} for dtype in ("float16", "bfloat16", "float32")}
    bench.build("memmaps")
    exact = stored(bench, "float32/resid")[:]
    for dtype, on_disk in (("float16", np.float16), ("bfloat16", np.uint16), ("float32", np.float32)):
        rows, folder = stored(bench, f"{dtype}/resid"), bench.store / f"memmaps/{dtype}/resid"
        assert torch.equal(rows[:], exact.to(getattr(torch, dtype)).float())
        assert {np.load(path, mmap_mode="r").dtype for path in folder.glob("train/*.npy")} == {np.dtype(on_disk)}
        x, stats = rows[:].double().numpy(), stored(bench, f"{dtype}/resid", "val").stats
        np.testing.assert_allclose(np.load(folder / "stats.npy")[:2], [x.mean(0), x.var(0)], rtol=1e-10)
        np.testing.assert_allclose(stats.mean, x.mean(0), rtol=1e-6)
        np.testing.assert_allclose(stats.variance, x.var(0), rtol=1e-6)
        assert stats.scale == pytest.approx(np.sqrt(32 / ((x - x.mean(0)) ** 2).sum(1).mean()), rel=1e-10)


def test_float16_overflow_is_an_error(bench, lm, gpt2):
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    model.transformer.h[1].mlp.c_proj.bias.data[0] = 1e5
    model.save_pretrained(bench.root / "loud")
    lm |= {"model": "loud", "dtype": "float16"}
    with pytest.raises(DataError, match=r"lm\.sites\.resid reaches 1e\+05.*float16.*dtype: bfloat16"):
        bench.build("memmaps")
    assert not (bench.store / "shards/lm").exists()
    lm["dtype"] = "bfloat16"
    bench.build("memmaps")
    assert stored(bench, "lm/resid")[:][:, 0].min() > 9e4


def test_stock_webdataset_reads_the_tars(bench, lm):
    bench.build("memmaps")
    tars = [str(path) for path in (bench.store / "shards/lm/resid/train").glob("*.tar")]
    records = sorted(webdataset.WebDataset(tars, shardshuffle=False), key=lambda record: record["__key__"])
    rows = np.concatenate([np.load(io.BytesIO(record["rows.npy"])) for record in records])
    np.testing.assert_array_equal(rows, stored(bench, "lm/resid")[:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": {"a": "transformer.h.1.mpl"}}, r"has no module 'transformer.h.1.mpl'.*'transformer.h.1.mlp'"),
        ({"sites": {"a": "transformer.h"}}, r"sites\.a: the forward pass on text does not call"),
        ({"sites": {"a": "transformer.wpe"}}, r"sites\.a .* no rows of its own"),
        ({"sites": {"a": {"module": "transformer.wte", "signal": "input"}}}, "no rows of floats"),
        ({"sites": {"a": {"module": "transformer.h.0.mlp.c_fc", "signal": "diff"}}}, "has no `diff`"),
        ({"sites": {"a": {"module": "transformer.h.0.mlp.c_fc", "channel_axis": 1}}}, "no row per token"),
        ({"sites": {"a": {"module": "transformer.h.0", "batch_axis": 2}}}, "Correct its `batch_axis`"),
    ],
)
def test_a_site_that_does_not_fit_is_refused(bench, lm, change, message):
    lm |= change
    with pytest.raises(ConfigError, match=message):
        bench.build("shards")


def test_a_tokenizer_context_or_model_that_does_not_fit_is_refused(bench, lm, gpt2, dino):
    dataset = bench.settings["datasets"]["text"]
    tiny.save_tokenizer(bench.root / "other", vocabulary=300)
    dataset["tokenizer"] = "other"
    with pytest.raises(ConfigError, match=r"datasets\.text\.tokenizer: other does not have the vocabulary"):
        bench.build("shards")
    dataset |= {"tokenizer": gpt2, "context": 65}
    with pytest.raises(ConfigError, match=r"datasets\.text\.context is 65.*takes 64"):
        bench.build("shards")
    lm["model"] = dino
    with pytest.raises(ConfigError, match="is not a text model"):
        bench.build("shards")


def test_a_resolution_that_does_not_fit_is_refused(image_bench, gpt2):
    image_bench.settings["datasets"]["images"]["resolutions"] = [30]
    with pytest.raises(ConfigError, match="resolution 30 is no multiple of the patch size"):
        image_bench.build("shards")
    image_bench.settings["activations"]["vit"]["model"] = gpt2
    with pytest.raises(ConfigError, match="is a text model"):
        image_bench.build("shards")


@pytest.fixture
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: True)
    monkeypatch.setattr(precision, "_FEWEST_PARAMETERS", 0)


def precisions(bench):
    return {name: site["source"]["precision"] for name, site in bench.manifest("shards/lm")["details"]["sites"].items()}


@pytest.fixture
def fragile(bench, lm, gpt2):
    """The last block adds 300 to a stream that bfloat16 then rounds to even numbers, and takes it away again."""
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    model.transformer.h[2].attn.c_proj.bias.data += 300
    model.transformer.h[2].mlp.c_proj.bias.data -= 300
    model.save_pretrained(bench.root / "fragile")
    lm["model"] = "fragile"


@pytest.mark.usefixtures("fast_bfloat16", "fragile")
def test_auto_takes_bfloat16_only_where_the_probe_finds_it_close(bench, lm, loads):
    lm["sites"] = {"early": "transformer.wte"}
    bench.settings["activations"]["exact"] = lm | {"precision": "float32"}
    bench.build("memmaps")
    assert precisions(bench) == {"early": "bfloat16"}
    rounded, exact = stored(bench, "lm/early")[:], stored(bench, "exact/early")[:]
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02

    del bench.settings["activations"]["exact"]
    lm["sites"] = {"early": "transformer.wte", "late": "transformer.h.2"}
    assert bench.build("memmaps") == ["shards/lm", "memmaps/lm/late"]
    assert precisions(bench) == {"early": "bfloat16", "late": "float32"}

    shutil.rmtree(bench.store)
    bench.build("shards")
    assert precisions(bench) == {"early": "float32", "late": "float32"}


def test_auto_stays_in_float32_where_bfloat16_is_no_faster(bench, lm, loads, fast_bfloat16, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: False)
    bench.build("shards")
    assert loads == ["float32"]

    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: True)
    tiny.write_texts(bench.root / "text", [50], size=400)
    bench.build("shards")
    assert loads == ["float32", "float32"], "the choice is recorded in the store"


def test_a_harvest_that_cannot_fit_the_disk_is_refused(bench, lm, monkeypatch):
    usage = shutil.disk_usage(bench.root)._replace(free=10_000)
    monkeypatch.setattr(harvest.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StoreError, match=r"activations\.lm needs .* 10\.0 kB free.*max_rows.*keep_shards"):
        bench.build("shards")
    lm["max_rows"] = 50
    bench.build("shards")
    assert sum(bench.manifest("shards/lm")["counts"].values()) == 50
