import io
import math
import pickle
import tarfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline import ShardLoader
from sae_pipeline.activations.shard_loader import shuffled_batches
from sae_pipeline.errors import ConfigError, DataError, PipelineError
from sae_pipeline_tests.activations.references import origins, stored
from sae_pipeline_tests.reports.contents import assert_shows_its_sae

BLOCK = "unet.mid_block.attentions.0"


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, value in members.items():
            stream = io.BytesIO()
            if name.endswith(".npy"):
                np.save(stream, np.asarray(value))
            elif name.endswith(".pth"):
                torch.save(value, stream)
            info = tarfile.TarInfo(name)
            info.size = stream.tell()
            tar.addfile(info, io.BytesIO(stream.getvalue()))


def write_run(folder, seed, width=16):
    """The SDXL-Unbox layout. Returns each signal as [items, steps, channels, height, width]."""
    both = torch.randn((2, 5, 3, 2, width, 4, 4), generator=torch.Generator().manual_seed(seed)).half()
    members = {}
    for record in range(5):
        members[f"sample_{record}.output.pth"], members[f"sample_{record}.diff.pth"] = map(torch.clone, both[:, record])
        members[f"sample_{record}.gen_args.json"] = None
    write_tar(folder / f"{BLOCK}.tar", members)
    write_tar(folder / "images.tar", {"sample_0.images.npy": np.zeros((3, 8, 8, 3), np.uint8)})
    return dict(zip(("output", "diff"), both.flatten(1, 2).float(), strict=True))


def in_order(rows):
    return sorted(map(tuple, rows.tolist()))


@pytest.fixture
def runs(bench):
    sites = {name: {"module": BLOCK, "signal": name} for name in ("output", "diff")}
    bench.settings = {"activations": {"sdxl": {"shards": ["runs/a", "runs/b"], "sites": sites, "val_fraction": 0.3}}}
    return {f"runs/{name}/{BLOCK}.tar": write_run(bench.root / "runs" / name, seed) for seed, name in enumerate("ab")}


def test_sdxl_unbox_runs_become_memmaps_with_no_copy_of_the_tars(bench, runs):
    bench.build("memmaps")
    for signal in ("output", "diff"):
        rows = stored(bench, f"sdxl/{signal}", "all")
        places = origins(rows)
        wanted = [runs[at.path][signal][at.item, at.timestep].flatten(1)[:, at.position] for at in places]
        assert torch.equal(rows[:], torch.stack(wanted))
        assert len(set(places)) == 2 * 15 * 2 * 16
        assert 0 < len(stored(bench, f"sdxl/{signal}", "val")) < len(places)
    assert not list(bench.store.rglob("*tar"))
    assert sum(path.stat().st_size for path in (bench.store / "shards/sdxl/").rglob("*")) < 30_000


def test_a_new_run_folder_costs_only_its_own_rows(bench, runs):
    bench.build("memmaps")
    before = in_order(stored(bench, "sdxl/diff", "val")[:])
    write_run(bench.root / "runs/c", 2)
    bench.settings["activations"]["sdxl"]["shards"].append("runs/c")
    bench.build("memmaps")
    assert bench.manifest("memmaps/sdxl/diff")["work"] == {"computed": 480, "reused": 960}
    assert bench.manifest("shards/sdxl")["work"] == {"computed": 480, "reused": 960}
    bench.settings["activations"]["sdxl"]["shards"].remove("runs/c")
    bench.build("memmaps")
    assert bench.manifest("memmaps/sdxl/diff")["work"]["computed"] == 0
    assert in_order(stored(bench, "sdxl/diff", "val")[:]) == before


@pytest.mark.parametrize(
    ("shape", "axis", "suffix"),
    [((7, 6), None, "npy"), ((2, 5, 6), -1, "pth"), ((6, 3, 3), 0, "npy"), ((2, 6, 3, 3), 1, "pth")],
)
def test_members_of_two_to_four_dimensions(bench, shape, axis, suffix):
    tensors = torch.randn(4, *shape)
    members = {}
    for number, tensor in enumerate(tensors):
        members |= {f"./{number}.acts.{suffix}": tensor.clone(), f"./{number}.ids.npy": [number]}
    write_tar(bench.root / "one {1..2}.tar", members)
    site = {"member": f"acts.{suffix}", "channel_axis": axis}
    bench.settings = {"activations": {"x": {"shards": "one {1..2}.tar", "sites": {"a": site}, "dtype": "float32"}}}
    bench.build("memmaps")
    wanted = torch.cat([tensor.movedim(-1 if axis is None else axis, -1).reshape(-1, 6) for tensor in tensors])
    assert in_order(stored(bench, "x/a", "all")[:]) == in_order(wanted)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.ones(4, 7), "Mixed widths"),
        (torch.full((4, 6), torch.nan), "non-finite"),
        (torch.full((4, 6), 1e6), "past the range of float16"),
        (torch.ones(4, 6), "constant"),
        (torch.ones(4, 6, 2), "channel_axis"),
        (torch.ones(4, 6).long(), "Give floats"),
        ({"rows": torch.ones(4, 6)}, "holds a dict"),
        (Fraction(1, 2), "more than tensors"),
    ],
)
def test_bad_members_fail_the_build_by_name(bench, second, message):
    write_tar(bench.root / "run/bad.tar", {"0.output.pth": torch.ones(4, 6), "1.output.pth": second})
    bench.settings = {"activations": {"x": {"shards": "run", "sites": {"a": {}}, "val_fraction": 0}}}
    bench.settings["activations"]["x"] |= {"dtype": "float16"} if "float16" in message else {}
    with pytest.raises(DataError, match=message) as caught:
        bench.build("memmaps")
    assert "bad.tar" in str(caught.value)
    assert not (bench.store / "memmaps/x/a").exists()


def test_a_tar_cut_anywhere_is_refused(bench, runs):
    path = bench.root / f"runs/b/{BLOCK}.tar"
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        boundary = tar.getmember("sample_3.output.pth").offset
    for size in (0, boundary, boundary + 100, boundary + 1000):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"runs/b/unet.*tar is (truncated|empty)"):
            bench.build("shards")


def test_a_missing_signal_is_refused(bench):
    write_tar(bench.root / "run/x.tar", {f"{n}.diff.npy": np.eye(3) * n for n in (1, 2)})
    bench.settings = {"activations": {"x": {"shards": "run", "sites": {"a": {"signal": "output"}}}}}
    with pytest.raises(DataError, match=r"x\.tar: the record 1 has no output tensor, only diff\.npy"):
        bench.build("shards")


@settings(deadline=None, database=None)
@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 40), st.integers(1, 60))
def test_the_buffer_gives_every_row_exactly_once(sizes, batch_size, capacity):
    records = torch.arange(sum(sizes))[:, None].split(sizes) if sizes else []
    batches = list(shuffled_batches(records, batch_size, capacity, "cpu", np.random.default_rng(0)))
    assert sorted(int(row) for batch in batches for row in batch) == list(range(sum(sizes)))
    assert [len(batch) for batch in batches[:-1]] == [batch_size] * (-(-sum(sizes) // batch_size) - 1)


def test_the_buffer_reads_no_further_ahead_than_its_size():
    read = []
    records = (read.append(number) or torch.full((10, 1), number) for number in range(100))
    for given_so_far, _ in enumerate(shuffled_batches(records, 10, 50, "cpu", np.random.default_rng(0))):
        assert len(read) <= given_so_far + 5


def test_the_loader_reads_an_imported_set_and_foreign_folders(bench, runs):
    bench.build("memmaps")
    loader = ShardLoader(bench.store / "shards/sdxl", "diff", batch_size=50, buffer_rows=128)
    first, second = list(loader), list(loader)
    assert len(first) == len(loader)
    assert in_order(torch.cat(first)) == in_order(torch.cat(second)) == in_order(stored(bench, "sdxl/diff")[:])
    assert not torch.equal(first[0], second[0])
    foreign = ShardLoader([bench.root / "runs/a", bench.root / "runs/b"], {"module": BLOCK, "signal": "diff"})
    assert in_order(torch.cat(list(foreign))) == in_order(stored(bench, "sdxl/diff", "all")[:])
    with pytest.raises(ConfigError, match="Did you mean 'diff'"):
        ShardLoader(bench.store / "shards/sdxl", "dif")
    write_run(bench.root / "runs/a", 9)
    with pytest.raises(PipelineError, match="changed or went away"):
        list(loader)


def test_foreign_tars_never_pass_for_a_holdout(bench):
    with pytest.raises(ConfigError, match="no split 'val'"):
        ShardLoader([bench.root], split="val")


def test_the_loader_reads_a_harvest(bench, lm):
    bench.build("memmaps")
    batches = ShardLoader(bench.store / "shards/lm", split="val", batch_size=33, buffer_rows=10)
    assert in_order(torch.cat(list(batches))) == in_order(stored(bench, "lm/resid", "val")[:])


@pytest.mark.parametrize("is_stored", [True, False])
def test_ranks_and_workers_share_the_rows_between_them(bench, runs, monkeypatch, is_stored):
    bench.build("shards")
    foreign = ([bench.root / "runs/a", bench.root / "runs/b"], {"module": BLOCK, "signal": "diff"})
    arguments = (bench.store / "shards/sdxl", "diff") if is_stored else foreign
    whole = torch.cat(list(ShardLoader(*arguments)))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    shares = []
    for rank in (0, 1):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        loader = pickle.loads(pickle.dumps(ShardLoader(*arguments, batch_size=16, seed=rank)))
        in_workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
        first, second = (torch.cat([batch for batch in in_workers]) for _ in range(2))  # noqa: C416  (list asks for len)
        assert in_order(first) == in_order(second)
        assert not torch.equal(first, second)
        assert not is_stored or len(loader) == math.ceil(len(first) / 16)
        shares.append(first)
    assert in_order(torch.cat(shares)) == in_order(whole)


def test_imported_shards_build_through_to_a_report(bench, runs):
    bench.settings["saes"] = {"s": {"data": "sdxl/diff", "latents": 32, "k": 4, "rows": 256, "batch_size": 64}}
    bench.build()
    assert_shows_its_sae(bench, "s")


def test_a_member_that_a_record_holds_twice_is_named(bench):
    write_tar(bench.root / "run/rows.tar", {"a.acts.npy": np.ones((4, 8), np.float32)})
    with tarfile.open(bench.root / "run/rows.tar") as tar:
        member = tar.getmember("a.acts.npy")
        content = tar.extractfile(member).read()
    with tarfile.open(bench.root / "run/rows.tar", "a") as tar:
        tar.addfile(member, io.BytesIO(content))
    bench.settings = {"activations": {"set": {"shards": "run", "sites": {"x": {"member": "acts.npy"}}}}}
    with pytest.raises(PipelineError, match=r"rows.tar holds a.acts.npy twice"):
        bench.build("memmaps")
