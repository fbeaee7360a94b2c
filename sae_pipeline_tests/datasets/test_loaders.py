import itertools
import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from sae_pipeline import ImageLoader, MixedLoader, PixelHead, PixelStem, TextLoader, open_dataset
from sae_pipeline.errors import ConfigError, DataError
from testbed import tiny


def text_path(bench):
    bench.build(until="datasets")
    return bench.store / "datasets/text"


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_blocks_are_the_running_text_with_one_bos_per_file(text_bench, tokenizer):
    tiny.write_texts(text_bench.root / "text", [3], size=50_000)
    tiny.write_texts(text_bench.root / "held", [99])
    (text_bench.root / "held/z.txt").write_text(tiny.prose(0))  # also the first training file
    text_bench.settings["datasets"]["text"]["val_path"] = "held"
    path = text_path(text_bench)
    for split, folder, skip in [("train", "text", 1), ("val", "held", 0)]:
        files = sorted((text_bench.root / folder).iterdir())[skip:]
        stream = [token for file in files for token in [0, *tokenizer(file.read_text())["input_ids"]]]
        blocks = torch.cat(list(TextLoader(path, split, shuffle=False)))
        assert blocks.shape == (len(stream) // 33, 33)
        assert blocks.flatten().tolist() == stream[: blocks.numel()]


def test_epochs_are_shuffled_whatever_the_workers(text_bench):
    path, state = text_path(text_bench), torch.get_rng_state()
    loader = TextLoader(path, batch_size=7, context=20)
    first, second = lists(loader), lists(loader)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(first) == len(loader)
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == sorted(lists(loader.dataset))
    assert lists(TextLoader(path, batch_size=7, context=20, workers=2)) == first
    assert {len(batch) for batch in TextLoader(path, batch_size=7, drop_last=True)} == {7}


def test_numpy_numbers_give_a_json_state_and_too_little_text_is_an_error(text_bench):
    path = text_path(text_bench)
    state = TextLoader(path, batch_size=np.int64(4), seed=np.int64(1), context=np.int64(8)).state_dict()
    assert json.loads(json.dumps(state)) == TextLoader(path, batch_size=4, seed=1, context=8).state_dict()
    for options in ({"context": 100_000}, {"batch_size": 100_000, "drop_last": True}):
        with pytest.raises(ConfigError, match="gives no batch"):
            TextLoader(path, "val", **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_resume_is_exact(text_bench, workers):
    path = text_path(text_bench)
    whole, stopped, resumed = (TextLoader(path, batch_size=16, workers=count) for count in (0, workers, 0))
    seen = lists(itertools.islice(stopped, 3))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert seen + lists(resumed) + lists(resumed) == lists(whole) + lists(whole)
    with pytest.raises(ConfigError, match="other data or loader settings"):
        TextLoader(path, batch_size=8).load_state_dict(stopped.state_dict())


def test_image_batches(image_bench):
    image_bench.build(until="datasets")
    path = image_bench.store / "datasets/images"
    data, loader = open_dataset(path, "val"), ImageLoader(path, "val", batch_size=4, dtype=torch.float64)
    batch = loader.sample()
    for size in (8, 32):
        expected = torch.stack([data[item][size] for item in batch.items]).permute(0, 2, 3, 1).double() / 255
        assert torch.equal(batch.grid(size), expected)
        assert torch.equal(batch.sequence(size), expected.reshape(4, -1, 3))
    assert [loader.labels[label] for label in batch.labels] == [data.origin(item).label for item in batch.items]
    assert sorted(torch.cat([batch.items for batch in loader]).tolist()) == list(range(len(data)))
    assert ImageLoader(path, batch_size=99, device="meta").sample().grid(8).is_meta
    with pytest.raises(ConfigError, match="needs a text dataset"):
        TextLoader(path)

    mixed = MixedLoader({"train": ImageLoader(path), "val": loader}, {"train": 5, "val": 2})
    assert next(iter(mixed))["images", 8].shape == (7, 8, 8, 3)
    assert next(iter(MixedLoader({"val": loader}, {"val": 3}, join=False)))["val"].grid(8).shape == (3, 8, 8, 3)


def test_a_resolution_that_was_not_built_is_named(image_bench):
    image_bench.build("datasets")
    batch = ImageLoader(image_bench.store / "datasets/images").sample()
    for view in (batch.grid, batch.sequence):
        with pytest.raises(ConfigError, match=r"\[8, 32\], not 16"):
            view(16)


def test_pixel_stem_and_head():
    stem, head, x = PixelStem(16), PixelHead(16), torch.rand(2, 5, 3)
    hidden = x @ stem.weight.T + stem.bias
    normal = (hidden - hidden.mean(-1, keepdim=True)) / (hidden.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(head(stem(x)), torch.sigmoid(normal @ head[1].weight.T + head[1].bias))


@pytest.mark.parametrize("batch_size", [1, 3, 7, 100])
def test_quotas_are_exact_and_short_sources_cycle(batch_size):
    short = DataLoader(range(100, 110), batch_size, shuffle=True, generator=torch.Generator().manual_seed(0))
    loader = MixedLoader({"long": DataLoader(range(40), batch_size), "short": short}, {"long": 4, "short": 3})
    batches = list(loader)
    assert len(batches) == len(loader) == 10
    assert all(batch.source.tolist() == [0] * 4 + [1] * 3 for batch in batches)
    rows = torch.stack([batch["data"] for batch in batches])
    assert rows[:, :4].flatten().tolist() == list(range(40))
    cycles = rows[:, 4:].reshape(3, 10)
    assert cycles.sort().values.tolist() == [list(range(100, 110))] * 3
    assert len(cycles.unique(dim=0)) == 3


def test_a_field_of_some_sources_stays_with_its_rows():
    a = DataLoader([{"x": n, "meta": {"twice": 2 * n}} for n in range(1, 8)], 3)
    b = DataLoader([{"x": -n, "name": f"n{n}"} for n in range(1, 4)], 2)
    batches = list(MixedLoader({"a": a, "b": b}, {"a": 2, "b": 2}))
    assert len(batches) == 4
    for batch in batches:
        assert batch["meta", "twice"].tolist() == [*(2 * batch["x"][:2]).tolist(), 0, 0]
        assert batch["name"] == [None, None, *(f"n{-x}" for x in batch["x"][2:])]
        assert batch.masks["name"].tolist() == (~batch.masks["meta", "twice"]).tolist() == [False, False, True, True]


def test_unjoined_batches_keep_their_form():
    Pair = namedtuple("Pair", "x name")
    rows = {"tuple": ("a", 1), "named": Pair(1, "a"), "nested": {"m": {"x": 1}}, "text": "a"}
    loaders = {name: DataLoader([row] * 5, 3) for name, row in rows.items()}
    batch = next(iter(MixedLoader(loaders, dict.fromkeys(rows, 4), join=False)))
    assert batch["tuple"][0] == batch["named"].name == batch["text"] == ["a"] * 4
    assert batch["tuple"][1].tolist() == batch["named"].x.tolist() == batch["nested"]["m"]["x"].tolist() == [1] * 4


def test_the_length_needs_no_reading_where_a_sampler_tells_it():
    class Unreadable(Dataset):
        def __len__(self):
            return 11

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(11))

    assert len(MixedLoader({"a": DataLoader(Unreadable(), 4, drop_last=True)})) == 2
    assert (
        len(MixedLoader({"a": DataLoader(Unreadable(), batch_sampler=BatchSampler(range(11), 4, False))}, {"a": 2}))
        == 6
    )
    assert len(MixedLoader({"a": DataLoader(Stream(), 4)})) == 3


def test_wrong_mixtures_are_refused():
    with pytest.raises(ConfigError, match="quotas"):
        MixedLoader({"a": [torch.zeros(2)]}, {"b": 1})
    with pytest.raises(DataError, match="'a' is empty"):
        MixedLoader({"a": []}, {"a": 1})
    with pytest.raises(DataError, match="different shapes"):
        list(MixedLoader({"a": [torch.zeros(2, 3)], "b": [torch.zeros(2, 4)]}, {"a": 1, "b": 1}))
