"""Batches come in the order that the first release gave, so that a resumed run and a user's loop see the same rows."""

import numpy as np
import pytest
import torch
import webdataset

from sae_pipeline import ShardLoader, open_activations
from sae_pipeline.activations.batches.mixture import Mixture


def numbered(first, count):
    return np.arange(first, first + count, dtype="f4")[:, None].repeat(2, 1)


def test_the_shard_loader(tmp_path):
    with (tmp_path / "a.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
        for number in range(4):
            tar.write({"__key__": str(number), "acts.npy": numbered(5 * number, 5)})
    loader = ShardLoader(tmp_path / "a.tar", {"member": "acts.npy"}, batch_size=3, buffer_rows=8, seed=1)
    expected = [7, 0, 1, 4, 13, 6, 3, 9, 14, 17, 10, 5, 19, 12, 16, 2, 8, 11, 15, 18]
    assert torch.cat(list(loader))[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("shuffle_rows", "expected"),
    [
        (100, [0, 5, 8, 31, 27, 1, 10, 7, 20, 24, 11, 6, 9, 21, 23, 3, 4, 2, 25, 30, 0, 1, 3, 26, 29]),
        (1, [10, 4, 0, 31, 26, 6, 7, 8, 27, 30, 1, 3, 9, 29, 28, 11, 5, 2, 20, 21, 2, 7, 4, 22, 23]),
    ],
)
def test_a_mixture(bench, shuffle_rows, expected):
    for name, first in (("a", 0), ("b", 20)):
        np.save(bench.root / f"{name}.npy", numbered(first, 12))
    bench.settings = {"activations": {"x": {"arrays": {"a": "a.npy", "b": "b.npy"}, "val_fraction": 0}}}
    bench.build("memmaps")
    sources = {name: open_activations(bench.store / "memmaps/x" / name) for name in "ab"}
    mixture = Mixture(sources, {"a": 3, "b": 2}, 7, shuffle_rows, 4)
    assert torch.cat([mixture.batch(number) for number in range(5)])[:, 0].tolist() == expected
