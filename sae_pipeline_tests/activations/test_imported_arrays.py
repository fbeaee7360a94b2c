import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sae_pipeline import open_activations
from sae_pipeline.activations.batches.row_stream import RowStream
from sae_pipeline.activations.imports.arrays import import_rows
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DataError, StoreError
from sae_pipeline_tests.activations.references import origins, stored

ROWS = torch.randn((600, 8), generator=torch.Generator().manual_seed(0)).add(2).bfloat16().half().float()
X = ROWS.numpy()
FILES = {
    "plain.npy": (lambda path: np.save(path, X), True),
    "half.npy": (lambda path: np.save(path, X.astype(np.float16)), True),
    "double.npy": (lambda path: np.save(path, X.astype(np.float64)), True),
    "real_1_1.npy": (lambda path: np.save(path, X), True),
    "cc3m_v1.5_600_8.npy": (X.tofile, True),
    "brain.safetensors": (lambda path: save_file({"x": ROWS.bfloat16()}, path, {"note": "x"}), True),
    "fortran.npy": (lambda path: np.save(path, np.asfortranarray(X)), False),
    "big_endian.npy": (lambda path: np.save(path, X.astype(">f4")), False),
}


def build(bench, source, until="memmaps", **settings):
    bench.settings["activations"] = {"x": {"arrays": {"a": source}, "val_fraction": 0.2, **settings}}
    return bench.build(until)


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_rows_with_a_holdout_and_statistics(bench, name):
    write, in_place = FILES[name]
    write(bench.root / name)
    bench.settings["saes"] = {"s": {"data": "x/a", "latents": 16, "k": 2, "rows": 128, "batch_size": 64}}
    build(bench, name, "evals")
    assert torch.equal(stored(bench, "x/a", "all")[:], ROWS)
    train, val = stored(bench, "x/a"), stored(bench, "x/a", "val")
    kept, held = ([place.item for place in origins(rows)] for rows in (train, val))
    assert sorted(kept + held) == list(range(600))
    assert 60 < len(held) < 200
    assert torch.equal(val[:], ROWS[held])
    np.testing.assert_allclose(val.stats.mean, X[kept].mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(val.stats.variance, X[kept].var(0, np.float64), rtol=1e-6)
    assert bool(bench.manifest("memmaps/x/a")["external"]) == in_place
    assert (bench.store / "memmaps/x/a/train").exists() != in_place


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_of_sequences_keeps_items_and_positions(bench, order):
    sequences = X.reshape(100, 6, 8)
    np.save(bench.root / "x.npy", np.array(sequences, order=order))
    build(bench, "x.npy")
    rows = stored(bench, "x/a", "val")
    np.testing.assert_array_equal(rows[:], [sequences[place.item, place.position] for place in origins(rows)])


def test_one_tensor_of_several_must_be_named(bench):
    save_file({"image": ROWS, "text": -ROWS}, bench.root / "x.safetensors")
    with pytest.raises(DataError, match=r"x\.safetensors: name one of its tensors.*image, text"):
        build(bench, "x.safetensors")
    build(bench, {"path": "x.safetensors", "tensor": "text"})
    assert torch.equal(stored(bench, "x/a", "all")[:], -ROWS)


def test_normalized_rows_are_left_alone(bench):
    np.save(bench.root / "x.npy", X)
    build(bench, "x.npy", normalized=True)
    assert torch.equal(stored(bench, "x/a").stats.normalize(ROWS), ROWS)
    build(bench, "x.npy")
    assert stored(bench, "x/a").stats.normalize(ROWS).mean().abs() < 0.1


def test_a_changed_file_is_noticed_on_opening_even_with_its_old_time(bench):
    path = bench.root / "x.npy"
    np.save(path, X)
    build(bench, "x.npy")
    before = path.stat()
    np.save(path, -X)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(StoreError, match=r"x\.npy has changed"):
        stored(bench, "x/a")
    assert build(bench, "x.npy") == ["files/x", "memmaps/x/a"]
    assert torch.equal(stored(bench, "x/a", "all")[:], -ROWS)
    path.unlink()
    with pytest.raises(StoreError, match=r"x\.npy, which is gone"):
        stored(bench, "x/a")


def test_an_open_reader_and_a_running_training_notice_a_rewritten_file(array_bench):
    array_bench.build("memmaps")
    path, rows = array_bench.root / "rows.npy", open_activations(array_bench.store / "memmaps/rows/x")
    stream, first = RowStream(rows, [0], 1 << 20, 1), rows[:3]
    stream.take(0, 8)
    os.utime(path, (1, 1))
    assert torch.equal(rows[:3], first)
    np.save(path, 2 * np.load(path))
    for read in (lambda: rows[:3], lambda: stream.take(8, 8)):
        with pytest.raises(StoreError, match=r"rows\.npy has changed"):
            read()


def test_statistics_take_arrays_and_a_reader_names_a_list_of_origins_or_a_lost_file(array_bench):
    array_bench.build("memmaps")
    rows = open_activations(array_bench.store / "memmaps/rows/x")
    for change in (rows.stats.normalize, rows.stats.denormalize):
        assert torch.equal(change(rows[:3].numpy()), change(rows[:3]))
    with pytest.raises(TypeError, match="integer"):
        rows.origin([1, 2])
    (array_bench.root / "rows.npy").unlink()
    with pytest.raises(StoreError, match=r"rows\.npy, which is gone"):
        rows[0]


def test_a_store_that_moves_with_its_project_still_opens(bench, tmp_path):
    np.save(bench.root / "x.npy", X)
    build(bench, "x.npy")
    shutil.copytree(bench.root, tmp_path / "elsewhere", symlinks=True)
    shutil.rmtree(bench.root)
    assert torch.equal(open_activations(tmp_path / "elsewhere/artifacts/memmaps/x/a", "all")[:], ROWS)


def test_rows_are_indexed_like_a_tensor(bench):
    np.save(bench.root / "x.npy", np.asfortranarray(X))
    build(bench, "x.npy")
    rows = pickle.loads(pickle.dumps(stored(bench, "x/a", "all")))
    for index in (3, -1, slice(5, 900, 7), [9, 2, 9, -4], [], torch.tensor([[1, 2], [3, 0]]), ROWS[:, 0] > 2):
        assert torch.equal(rows[index], ROWS[index])
    for index in (600, [-601], 1.5):
        with pytest.raises(IndexError):
            rows[index]


def cut(path):
    np.save(path, X)
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x_601_8.npy", X.tofile, r"its name says \[601, 8\]"),
        ("x_599_8.npy", X.tofile, r"its name says \[599, 8\]"),
        ("x.npy", X.tofile, "neither .npy nor safetensors"),
        ("x.npy", cut, "truncated"),
        ("x.npy", lambda path: np.save(path, np.where(np.arange(600)[:, None] == 77, np.inf, X)), "row 77 holds non-"),
        ("x.safetensors", lambda path: save_file({"x": ROWS.bfloat16() / 0}, path), "row 0 holds non-finite"),
        ("x.npy", lambda path: np.save(path, np.full((600, 8), 0.1)), "constant"),
        ("x.npy", lambda path: np.save(path, X[0]), r"has the shape \[8\]"),
        ("x.npy", lambda path: np.save(path, X.astype(object)), "not floats"),
    ],
)
def test_bad_arrays_fail_the_build_by_name(bench, name, write, message):
    write(bench.root / name)
    with pytest.raises(DataError, match=message) as caught:
        build(bench, name)
    assert name in str(caught.value)


@pytest.mark.parametrize("shape", [(0,), (0, 8)])
def test_a_source_that_gives_no_rows_is_named(tmp_path, shape):
    with pytest.raises(DataError, match=r"rows\.db holds no rows"):
        import_rows(None, np.zeros(shape, np.float32), "float32", tmp_path / "rows.db", 0.05, Runtime())
