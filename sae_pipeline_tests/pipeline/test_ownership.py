"""The store deletes only what it made."""

import copy
import random
import shutil
from collections import namedtuple
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from sae_pipeline import build, load_sae
from sae_pipeline.cli import app
from sae_pipeline.engine.pipeline.maintenance import collect_garbage, verify
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import ConfigError, PipelineError, StoreError
from sae_pipeline_tests.orchestration.projects import SAE, stamps, versions, with_arrays, with_pixels
from testbed import tiny
from testbed.workbench import Workbench


def command(bench, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "-p", str(bench.file)], catch_exceptions=False).output


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "path"), [("books", "datasets/books"), ("books", "files/books"), ("b", "datasets")])
def test_raw_data_where_an_asset_would_go_stops_the_build_before_any_work(bench, gpt2, name, path):
    tiny.write_texts(bench.root / path, range(4))
    bench.settings = {"store": ".", "datasets": {name: {"kind": "text", "path": path, "tokenizer": gpt2}}}
    bench.write()
    before = stamps(bench.root)
    with pytest.raises(StoreError, match=rf"{path}.*set `store` to another folder"):
        build(bench.file)
    assert stamps(bench.root) == before
    assert make_plan(bench.pipeline()).errors


@pytest.mark.parametrize("kind", ["checkpoint", "asset", "link", "file"])
def test_a_persons_own_at_an_assets_path_is_refused_and_outlives_gc(bench, kind):
    with_arrays(bench).build("saes")
    mine, original = bench.store / "saes/mine", bench.store / "saes/s"
    if kind == "file":
        mine.write_text("notes")
    else:
        shutil.copytree(original, bench.root / "elsewhere" if kind == "link" else mine)
    if kind == "link":
        mine.symlink_to(bench.root / "elsewhere")
    if kind == "checkpoint":
        (mine / "manifest.json").unlink()
    collect_garbage(bench.pipeline(), checkpoints=True)
    bench.settings["saes"]["mine"] = {"data": "a/x", **SAE, "k": 2}
    with pytest.raises(StoreError, match="saes/mine is where the asset saes/mine goes"):
        bench.materialize("files/a")
    collect_garbage(bench.pipeline(), checkpoints=True)
    assert mine.read_text() == "notes" if kind == "file" else load_sae(mine).k == 4


def test_the_same_asset_of_another_store_is_kept_when_it_is_replaced(bench, tmp_path):
    theirs = with_arrays(Workbench(tmp_path / "theirs"), k=7)
    theirs.build("saes")
    shutil.copytree(theirs.store / "saes/s", bench.store / "saes/s")
    with_arrays(bench, keep_checkpoints=0).build("saes")
    collect_garbage(bench.pipeline())
    assert sorted(load_sae(each).k for each in bench.store.glob(".versions/saes/s/*")) == [4, 7]


@pytest.mark.parametrize("seed", range(3))
def test_files_that_it_did_not_write_survive_everything(bench, monkeypatch, seed):
    chance, planted = random.Random(seed), set()
    with_pixels(bench, keep_checkpoints=0, checkpoint_every=4)
    if seed:
        bench.settings["store"], bench.store = ".", bench.root

    def plant():
        """In every folder that there is, some of them under a name that the store uses elsewhere."""
        for folder in [bench.root, *(path for path in bench.root.rglob("*") if path.is_dir())]:
            if folder.relative_to(bench.root).as_posix().partition("/")[0] != "images" and "mine" not in folder.parts:
                name = chance.choice(["notes.txt", "rows.npy", "mine/cfg.json", "mine/manifest.json", "run-best/x"])
                if not (folder / name).exists() and "run-best" not in folder.parts:
                    (folder / name).parent.mkdir(exist_ok=True)
                    planted.add(content := f"mine {len(planted)}".encode())
                    (folder / name).write_bytes(content)

    def interrupted(until):
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            publish = Draft.publish

            def stop(draft):
                if draft.key.startswith(until):
                    raise KeyboardInterrupt
                return publish(draft)

            patch.setattr(Draft, "publish", stop)
            bench.build()

    bench.build()
    plant()
    for round_ in range(2):
        tiny.write_images(bench.root / "images", range(16 + 2 * round_, 18 + 2 * round_))
        interrupted(chance.choice(["datasets", "shards", "memmaps"]))
        plant()
        interrupted("saes")
        plant()
        bench.settings["saes"]["s"]["k"] = 2 + round_
        bench.build(runtime=Runtime(force=bool(round_)))
        plant()
    assert list(verify(bench.pipeline(), Runtime())) == []
    for form in ("saelens", "sparsify", "site"):
        for target in (
            bench.root / f"out-{form}",
            chance.choice(list(bench.store.glob("saes/**/mine")) or [bench.root]),
        ):
            with suppress(PipelineError):
                command(bench, "export", "s", target, "--format", form)
    collect_garbage(bench.pipeline())
    bench.settings = {key: value for key, value in bench.settings.items() if key == "store"}
    notes = collect_garbage(bench.pipeline(), checkpoints=True).notes
    assert len(planted) > 200
    assert planted <= contents(bench.root)
    assert any("the store deletes only what it has a record of" in note for note in notes)
    hidden = (path for name in (".versions", ".work", ".aside") for path in (bench.store / name).rglob("*"))
    assert [path for path in hidden if path.is_file() and path.read_bytes() not in planted] == []


def test_an_export_replaces_no_weights(bench, tmp_path):
    with_arrays(bench).build("saes")
    (tmp_path / "sae_weights.safetensors").write_text("mine")
    with pytest.raises(ConfigError, match=r"holds a checkpoint's sae_weights\.safetensors already"):
        command(bench, "export", "s", tmp_path, "--format", "saelens")


def test_a_version_that_the_project_starts_from_is_not_pruned(bench):
    with_arrays(bench, keep_checkpoints=0).build("saes")
    first = versions(bench)["saes/s"]
    bench.settings["saes"] |= {"s": {"data": "a/x", **SAE, "k": 2, "keep_checkpoints": 0}}
    bench.settings["saes"] |= {"next": {"data": "a/x", **SAE, "init_from": first}}
    bench.build("saes")
    assert load_sae(first).k == 4


@pytest.fixture
def second(bench):
    """Another project file in the same folder, with the same rows and an SAE of its own."""
    other = Workbench(with_arrays(bench).root)
    other.file, other.settings = bench.root / "other.yaml", copy.deepcopy(bench.settings)
    other.settings["saes"] = {"theirs": other.settings["saes"]["s"] | {"k": 2}}
    bench.build("evals")
    other.build("evals")
    return other


@pytest.mark.parametrize("state", ["recorded", "built by an earlier release", "broken"])
def test_gc_leaves_the_assets_of_another_project_file(bench, second, state):
    if state == "broken":
        second.file.write_text("saes: [")
    if state == "built by an earlier release":
        (bench.store / ".store.json").write_text('{"format": 1, "project": ".."}')
    before = versions(bench)
    bench.settings = {}
    collect_garbage(bench.pipeline(), checkpoints=True)
    own = set() if state == "broken" else {"saes/s", "evals/s"}
    assert set(before) - set(versions(bench)) == own
    second.file.unlink()
    collect_garbage(bench.pipeline(), checkpoints=True)
    assert versions(bench) == {}


def test_two_project_files_do_not_replace_each_others_assets(bench, second):
    second.settings["saes"]["s"] = bench.settings["saes"]["s"] | {"k": 2}
    with pytest.raises(ConfigError, match=r"saes\.s: .*sae\.yaml builds saes/s in the same store with other settings"):
        second.build("saes")
    assert load_sae(bench.store / "saes/s").k == 4


def test_the_same_words_for_other_files_are_another_asset(bench):
    with_arrays(bench).settings["store"] = str(bench.store)
    bench.build("memmaps")
    other = with_arrays(Workbench(bench.root / "elsewhere"))
    other.settings = bench.settings
    with pytest.raises(ConfigError, match="in the same store with other settings or files"):
        other.build("memmaps")


def test_pruning_spares_what_another_project_file_starts_from_or_keeps(bench, second):
    first = (bench.store / "saes/s").resolve()
    second.settings["saes"]["theirs"]["init_from"] = str(first)
    second.write()
    for k in (3, 2):
        bench.settings["saes"]["s"] |= {"k": k, "keep_checkpoints": 1}
        bench.build("saes")
    second.settings["saes"]["s"] = bench.settings["saes"]["s"] | {"keep_checkpoints": 0}
    collect_garbage(second.pipeline())
    assert {load_sae(path).k for path in first.parent.iterdir()} == {2, 3, 4}


@pytest.mark.parametrize("arguments", [["plan"], ["gc", "--dry-run"], ["gc"], ["status"], ["verify"], ["keep", "s"]])
def test_looking_in_an_empty_folder_writes_nothing(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"There is no \./sae\.yaml.*sae-pipeline init"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("arguments", [["plan"], ["gc", "--dry-run"], ["status"]])
def test_looking_at_an_unbuilt_project_writes_nothing(bench, arguments):
    before = set(with_arrays(bench).root.rglob("*"))
    command(bench, *arguments)
    assert set(bench.root.rglob("*")) == before


def test_build_refuses_what_the_disk_cannot_hold_before_any_work(bench, monkeypatch):
    with_pixels(bench, latents=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**6))
    with pytest.raises(StoreError, match=r"the disk has 1\.0 MB free\. saes\.s takes the most: lower `latents`"):
        build(bench.file)
    assert not bench.store.exists()
    assert "memmaps/px/patches" in build(bench.file, "*memmaps/px/patches")
