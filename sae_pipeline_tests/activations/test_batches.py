import gc
import itertools
import shutil
import threading

import numpy as np
import psutil
import pytest
import torch

from sae_pipeline import open_activations
from sae_pipeline.activations.batches.mixture import Mixture
from sae_pipeline.activations.batches.prefetch import prefetched
from sae_pipeline.activations.batches.row_stream import RowStream
from sae_pipeline.activations.storage import reader
from sae_pipeline.errors import ConfigError
from testbed.workbench import Workbench

SIZES = {"a": 1000, "b": 90}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A row holds its own number and its source's. Fortran order makes them copies, in many small segments."""
    bench = Workbench(tmp_path_factory.mktemp("rows"))
    for number, (name, size) in enumerate(SIZES.items()):
        np.save(bench.root / f"{name}.npy", np.stack([np.arange(size), np.full(size, number)]).astype("f4").T)
    np.save(bench.root / "wide.npy", np.eye(3, dtype="f4"))
    arrays = {name: f"{name}.npy" for name in (*SIZES, "wide")}
    bench.settings = {"segment_mb": 0.002, "activations": {"x": {"arrays": arrays, "val_fraction": 0}}}
    bench.build("memmaps")
    return {name: open_activations(bench.store / f"memmaps/x/{name}") for name in arrays}


@pytest.mark.parametrize(
    ("shuffle_rows", "buffer_rows"), [(1000, 1), (1, 1), (999, 7), (10, 777), (10, 1000), (10, 4000)]
)
def test_each_epoch_holds_every_row_once_and_any_place_can_be_sought(sources, shuffle_rows, buffer_rows):
    def stream(seed=0):
        return RowStream(sources["a"], [seed], shuffle_rows, buffer_rows)

    whole = stream().take(0, 3000)[:, 0]
    assert whole.view(3, 1000).sort().values.tolist() == [list(range(1000))] * 3
    assert not torch.equal(whole[:1000], whole[1000:2000])
    assert not torch.equal(whole[:1000], stream(1).take(0, 1000)[:, 0])
    random, reused = np.random.default_rng(0), stream()
    for start, count in random.integers(1, 1400, (10, 2)).tolist():
        assert torch.equal(reused.take(start, count)[:, 0], whole[start : start + count])
    reused.keep_on("cpu")
    assert torch.equal(reused.take(700, 2000)[:, 0], whole[700:2700])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("shuffle_rows", "batches"), list(itertools.product((10, 10_000), (5, 50))))
def test_every_batch_has_its_quotas_on_any_device(sources, device, shuffle_rows, batches):
    def mixture():
        return Mixture({name: sources[name] for name in SIZES}, {"a": 28, "b": 4}, 0, shuffle_rows, 600)

    found, reference = torch.stack(list(mixture().iterate(3, 3 + batches, device))).cpu(), mixture()
    assert found[..., 1].tolist() == [[0] * 28 + [1] * 4] * batches
    assert torch.equal(found, torch.stack([reference.batch(number) for number in range(3, 3 + batches)]))


def test_the_longest_lasting_source_sets_the_epoch_and_statistics_follow_the_mixture(sources):
    mixture = Mixture({name: sources[name] for name in SIZES}, {"a": 100, "b": 3}, 0, 10_000, 600)
    assert mixture.batches_per_epoch == 30
    epoch = torch.cat([mixture.batch(number) for number in range(30)]).double()
    torch.testing.assert_close(mixture.stats.mean, epoch.mean(0).float())
    torch.testing.assert_close(mixture.stats.variance, epoch.var(0, correction=0).float())


def test_unequal_widths_are_refused(sources):
    with pytest.raises(ConfigError, match="a has width 2, b has width 2, wide has width 3"):
        Mixture(sources, dict.fromkeys(sources, 1), 0, 10, 10)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("width", [3, 64, 100])
def test_every_way_of_fetching_gives_the_rows_of_a_plain_permutation(bench, monkeypatch, dtype, width):
    np.save(bench.root / "a.npy", np.random.default_rng(width).normal(size=(width, 700)).astype(dtype).T)
    bench.settings = {"segment_mb": 0.002, "activations": {"x": {"arrays": {"a": "a.npy"}}}}
    bench.build("memmaps")
    rows = open_activations(bench.store / "memmaps/x/a")
    expected = rows[np.random.default_rng([5, 0, 1]).permutation(len(rows))]
    for most_mapped, shuffle_rows in ((1024, 1000), (1, 1000), (1, 1)):
        monkeypatch.setattr(reader, "MAX_MAPPED_FILES", most_mapped)
        stream = RowStream(open_activations(bench.store / "memmaps/x/a"), [5], shuffle_rows, 1 << 20)
        kept = [stream.take(start, 50)[1:].float() for start in range(0, 500, 50)]
        assert torch.equal(torch.cat(kept), expected[:500].view(10, 50, width)[:, 1:].flatten(0, 1))


@pytest.mark.parametrize(("threads", "ahead"), [(1, 0), (2, 4), (3, 50)])
def test_prefetching_keeps_the_order_passes_errors_on_and_leaves_no_thread(threads, ahead):
    before, fetched = threading.active_count(), []
    for numbers in (range(0), range(3, 4), range(3, 20)):
        assert list(prefetched(str, numbers, threads, ahead)) == list(map(str, numbers))
    failing = prefetched(lambda number: 6 // (2 - number), range(9), threads, ahead)
    assert [next(failing), next(failing)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(failing)
    endless = prefetched(fetched.append, range(10**12), threads, ahead)
    next(endless)
    endless.close()
    assert sorted(fetched) == list(range(ahead + 1))
    assert threading.active_count() <= before


def test_reading_holds_no_rows_open_and_outlives_the_files(bench):
    np.save(bench.root / "a.npy", np.arange(4000, dtype="f4").reshape(2, 2000).T)
    bench.settings = {"segment_mb": 0.002, "activations": {"x": {"arrays": {"a": "a.npy"}}}}
    bench.build("memmaps")
    rows, process = open_activations(bench.store / "memmaps/x/a"), psutil.Process()
    stream = RowStream(rows, [0], 10_000, 1)
    first = stream.take(0, len(rows))
    own = [file.path for file in process.open_files() if str(bench.root) in file.path]  # not an earlier test's
    assert not [path for path in own if path.endswith(".npy")]
    shutil.rmtree(bench.store)
    assert torch.equal(stream.take(len(rows), len(rows)).sort(0).values, first.sort(0).values)
    del rows, stream
    gc.collect()
    assert not [mapped for mapped in process.memory_maps() if str(bench.store) in mapped.path]
