import copy
import os
import shutil

import pytest

from sae_pipeline import load_sae, open_activations
from sae_pipeline.engine.pipeline.maintenance import collect_garbage, verify
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.store import Store
from sae_pipeline_tests.orchestration.projects import (
    PIXEL_KEYS,
    flip_a_byte,
    stamps,
    versions,
    with_arrays,
    with_pixels,
)
from testbed import tiny
from testbed.workbench import Workbench


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    bench = with_pixels(Workbench(tmp_path_factory.mktemp("original")))
    bench.build()
    return bench


@pytest.fixture
def built(original, bench):
    shutil.copytree(original.root, bench.root, symlinks=True, dirs_exist_ok=True)
    bench.settings = copy.deepcopy(original.settings)
    return bench


def faults(bench):
    return list(verify(bench.pipeline(), Runtime()))


def gc(bench, dry_run=False, checkpoints=False):
    return collect_garbage(bench.pipeline(), dry_run=dry_run, checkpoints=checkpoints)


def disk_use(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


@pytest.mark.parametrize("key", PIXEL_KEYS)
@pytest.mark.parametrize(("damage", "found"), [(flip_a_byte, "has changed bytes"), (os.unlink, "is missing")])
def test_verify_finds_damage_and_the_next_build_repairs_just_that(built, key, damage, found):
    before = built.manifest(key)
    name = max(before["files"], key=lambda name: ("train/" in name, "weights" in name, before["files"][name]["size"]))
    damage(built.store / key / name)
    assert faults(built) == [f"{key}: {name} {found}"]
    assert make_plan(built.pipeline()).reasons == {key: f"damaged: {name}"}
    assert built.build() == [key]
    assert faults(built) == []
    after = built.manifest(key)
    assert (after["fingerprint"], after["files"][name]) == (before["fingerprint"], before["files"][name])
    if before["collections"]:
        assert 0 < after["work"]["computed"] < after["work"]["reused"]


def test_any_file_of_any_data_stage_can_be_repaired(built):
    del built.settings["saes"]
    for key in PIXEL_KEYS[:4]:
        kinds = {(name.rpartition("/")[0], name.partition(".")[2]): name for name in built.manifest(key)["files"]}
        for name in filter(lambda name: "val" not in name, kinds.values()):
            flip_a_byte(built.store / key / name)
            assert f"{key}: {name} has changed bytes" in faults(built)
            assert key in built.build()
            assert faults(built) == []


def test_a_damaged_manifest_or_a_lost_link_is_found_and_put_right(built):
    flip_a_byte(built.store / "shards/px/manifest.json")
    (built.store / "evals/s").unlink()
    assert [fault.split(":")[0] for fault in faults(built)] == ["evals/s", "shards/px"]
    assert built.build() == ["shards/px"]
    assert faults(built) == []


def test_verify_reads_an_imported_array_too(bench):
    with_arrays(bench).build("memmaps")
    flip_a_byte(bench.root / "rows.npy")
    assert faults(bench) == [f"memmaps/a/x: the imported {bench.root / 'rows.npy'} is missing or has changed"]


def test_a_dry_run_removes_nothing_and_tells_what_gc_then_frees(built):
    (built.root / "images/red/image000.png").unlink()
    built.build()
    before, raw, used = stamps(built.root), stamps(built.root / "images"), disk_use(built.store)
    planned = gc(built, dry_run=True)
    assert stamps(built.root) == before
    freed = gc(built)
    assert (freed.paths, freed.size) == (planned.paths, planned.size)
    assert freed.size == used - disk_use(built.store) > 0
    assert stamps(built.root / "images") == raw
    assert (faults(built), built.build(), gc(built).paths) == ([], [], [])


def test_what_left_the_project_goes_but_checkpoints_only_on_request(bench):
    with_arrays(bench).build("evals")
    rows = (bench.root / "rows.npy").read_bytes()
    bench.settings = {}
    assert "--checkpoints" in gc(bench).notes[0]
    assert [path.name for path in bench.store.glob("[a-z]*/*") if path.is_symlink()] == ["s"]
    assert load_sae(bench.store / "saes/s").latents == 32
    gc(bench, checkpoints=True)
    assert (list((bench.store / "saes").iterdir()), gc(bench).notes) == ([], [])
    assert (bench.root / "rows.npy").read_bytes() == rows


def test_rows_imported_from_the_store_itself_are_kept(built):
    rows = next(path for path in (built.store / "memmaps/px/patches/train").iterdir())
    built.settings = {"activations": {"old": {"arrays": {"x": rows}}}}
    assert any("which the project imports" in note for note in gc(built).notes)
    assert rows.exists()
    assert not (built.store / "shards/px").exists()


def test_gc_spares_a_build_a_reader_and_work_that_will_be_resumed(built):
    store, reader = Store(built.store), open_activations(built.store / "memmaps/px/patches", "train")
    rows = reader[:]
    tiny.write_images(built.root / "images", range(16, 20))
    built.build("memmaps")
    for key in ("saes/s", "shards/px", "datasets/images"):
        store.work(key).mkdir(parents=True)
    with store.file_lock("shards/px"):
        notes = " ".join(gc(built).notes)
    assert "shards/px alone, which is being built" in notes
    assert "a reader has open" in notes
    assert [store.work(key).exists() for key in ("saes/s", "shards/px", "datasets/images")] == [True, True, False]
    assert reader[:].equal(rows)


def test_retraining_keeps_a_set_number_of_earlier_checkpoints(bench):
    with_arrays(bench, keep_checkpoints=2)
    for k in (1, 2, 3, 4):
        bench.settings["saes"]["s"]["k"] = k
        bench.build("saes")
    gc(bench)
    assert [load_sae(path).config.k for path in Store(bench.store).earlier_versions("saes/s")] == [3, 2]


@pytest.mark.parametrize("links_become", ["nothing", "text files"])
@pytest.mark.parametrize("first", ["gc", "build"])
def test_a_copy_without_its_links_loses_and_rebuilds_nothing(built, links_become, first):
    built.settings["saes"]["s"]["k"] = 3
    built.build()
    before = versions(built)
    for key, version in before.items():
        (built.store / key).unlink()
        if links_become == "text files":
            (built.store / key).write_text(str(version))
    assert make_plan(built.pipeline()).reasons == dict.fromkeys(PIXEL_KEYS, "its link is lost, and will be restored")
    assert set(gc(built, dry_run=True).paths).isdisjoint(before.values())
    if first == "gc":
        gc(built)
        assert versions(built) == before
    assert built.build() == []
    assert (versions(built), faults(built)) == (before, [])


@pytest.mark.parametrize("lost", ["manifest.json", "metrics.json"])
def test_gc_never_removes_the_last_whole_version(built, lost):
    whole = versions(built)["evals/s"]
    built.materialize("evals/s", Runtime(force=True))
    assert whole in gc(built, dry_run=True).paths
    (built.store / "evals/s" / lost).unlink()
    assert whole not in gc(built).paths
    assert (whole / "metrics.json").exists()
