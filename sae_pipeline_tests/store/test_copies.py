"""`push` and `pull`, through a folder. `e2e/test_bucket.py` runs them against an S3 server."""

import json
import shutil

import numpy as np
import pytest
import torch

from sae_pipeline import load_sae, open_features
from sae_pipeline.engine.copies import bucket as bucket_module
from sae_pipeline.engine.copies.bucket import Bucket, File, Push, Version
from sae_pipeline.engine.store.digests import digest_bytes
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import ConfigError, PipelineError, StoreError
from testbed import tiny
from testbed.workbench import Workbench


@pytest.fixture
def copy(command, tmp_path, monkeypatch):
    """Runs `push` or `pull` for a project."""
    monkeypatch.setattr(bucket_module, "PIECE_BYTES", 4096)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda verb, bench, *more: command(verb, tmp_path / "there", "--project", bench.write().file, *more)


def laptop_of(bench):
    """The same project and data, with no store."""
    laptop = Workbench(bench.root.with_name("laptop"))
    shutil.copytree(bench.root, laptop.root, ignore=shutil.ignore_patterns("artifacts"), dirs_exist_ok=True)
    laptop.settings = bench.settings
    return laptop


def files_under(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in folder.rglob("*") if path.is_file()}


def weights(bench):
    return (bench.store / "saes/s/sae_weights.safetensors").read_bytes()


def test_a_pulled_store_is_up_to_date_and_opens_by_its_url(text_bench, copy, command, tmp_path):
    text_bench.build()
    assert "Pushed 9 assets" in copy("push", text_bench)
    laptop = laptop_of(text_bench)
    assert "Pulled 9 assets" in copy("pull", laptop)
    assert laptop.build() == []
    assert "Every artifact is sound" in command("verify", "--project", laptop.file)

    before = files_under(tmp_path / "there")
    assert "Nothing was missing" in copy("push", laptop)
    assert "Nothing was missing" in copy("pull", text_bench)
    assert files_under(tmp_path / "there") == before

    url = f"file://{tmp_path}/there"
    sae = load_sae(f"{url}/saes/s")
    torch.testing.assert_close(sae.state_dict(), load_sae(laptop.store / "saes/s").state_dict())
    table = open_features(laptop.store / "features/s").table
    assert sae.home.features().table["label"] == open_features(f"{url}/features/s").table["label"] == table["label"]
    with pytest.raises(StoreError, match=r"has no saes/ss\. Did you mean 's'"):
        load_sae(f"{url}/saes/ss")
    with pytest.raises(ConfigError, match="and then /saes/NAME"):
        load_sae(url)


def test_only_what_has_grown_is_sent_and_nothing_there_is_replaced(text_bench, copy, tmp_path, monkeypatch):
    text_bench.build("memmaps")
    assert "saes/s has not been built, so it was not sent" in copy("push", text_bench)
    laptop = laptop_of(text_bench)
    copy("pull", laptop)
    before = files_under(tmp_path / "there")
    for bench in (text_bench, laptop):
        tiny.write_texts(bench.root / "text", [20])
    text_bench.build("memmaps")
    copy("push", text_bench)
    after = files_under(tmp_path / "there")
    assert before.items() <= after.items()
    size = lambda paths: sum(path.stat().st_size for path in paths)  # noqa: E731
    assert size(after.keys() - before.keys()) < size(before) / 3

    reads = spy_on_reads(monkeypatch)
    copy("pull", laptop)
    assert not {tmp_path / "there" / path for path in reads if path.startswith("pieces/")} & before.keys()
    assert laptop.build("memmaps") == []


def spy_on_reads(monkeypatch, fail_after=None):
    reads = []

    def read(self, path, real=Bucket.read):
        if len(reads) == fail_after:
            raise KeyboardInterrupt
        reads.append(path)
        return real(self, path)

    monkeypatch.setattr(Bucket, "read", read)
    return reads


def test_an_interrupted_push_shows_nothing_and_both_commands_resume(array_bench, copy, tmp_path, monkeypatch):
    array_bench.settings["saes"]["s"]["latents"] = 1024
    array_bench.build("saes")
    laptop = laptop_of(array_bench)
    monkeypatch.setattr("sae_pipeline.engine.copies.pulling.THREADS", 1)
    monkeypatch.setattr("sae_pipeline.engine.copies.pushing.THREADS", 1)
    with monkeypatch.context() as patch:
        spy_on_reads(patch, fail_after=30)
        copy("push", array_bench)
    with pytest.raises(StoreError, match="Nothing has been pushed"):
        copy("pull", laptop)
    sent = files_under(tmp_path / "there")
    copy("push", array_bench)
    assert len(sent) > 30
    assert sent.items() < files_under(tmp_path / "there").items()

    with monkeypatch.context() as patch:
        first = spy_on_reads(patch, fail_after=40)
        copy("pull", laptop, "--select", "saes/s")
    assert not (laptop.store / "saes/s").exists()
    second = spy_on_reads(monkeypatch)
    copy("pull", laptop, "--select", "saes/s")
    assert len(first) == 40
    assert [path for path in set(first) & set(second) if path.startswith("pieces/")] == []
    assert weights(laptop) == weights(array_bench)


def test_changed_bytes_are_refused_in_both_directions(array_bench, copy, tmp_path):
    array_bench.build("saes")
    copy("push", array_bench)
    digest = array_bench.manifest("saes/s")["files"]["sae_weights.safetensors"]["digest"]
    piece = tmp_path / f"there/pieces/{digest}.1"
    piece.write_bytes(piece.read_bytes()[::-1])
    laptop = laptop_of(array_bench)
    with pytest.raises(StoreError, match=f"{digest}.* arrived with changed bytes"):
        copy("pull", laptop)
    assert not (laptop.store / "saes/s").exists()

    piece.unlink()
    sound = weights(array_bench)
    (array_bench.store / "saes/s/sae_weights.safetensors").write_bytes(sound[::-1])
    with pytest.raises(StoreError, match="has changed bytes"):
        copy("push", array_bench)
    assert not piece.exists()


def test_a_pull_repairs_a_damaged_version(array_bench, copy):
    array_bench.build("saes")
    copy("push", array_bench)
    sound = weights(array_bench)
    (array_bench.store / "saes/s/sae_weights.safetensors").unlink()
    assert "Pulled 1 asset " in copy("pull", array_bench)
    assert weights(array_bench) == sound


def test_work_that_was_done_here_is_never_lost(array_bench, copy, command):
    laptop = laptop_of(array_bench)
    settings = array_bench.settings["saes"]["s"]

    def trained(bench, seed):
        settings["seed"] = seed
        bench.build("saes")
        return weights(bench)

    older = trained(laptop, 1)
    kept = trained(array_bench, 2)
    command("keep", "saes/s", "--project", array_bench.file)
    pushed = trained(array_bench, 3)
    copy("push", array_bench)
    copy("pull", laptop)
    assert weights(laptop) == pushed
    versions = laptop.store.glob(".versions/saes/s/*/sae_weights.safetensors")
    assert {path.read_bytes() for path in versions} == {older, kept, pushed}
    assert len(list(laptop.store.glob(".versions/saes/s/*/kept.json"))) == 1

    newer = trained(laptop, 4)
    assert "saes/s was built here after the pushed version, so yours stays" in copy("pull", laptop)
    assert weights(laptop) == newer
    copy("push", laptop)
    assert "saes/s has a newer version there" in copy("push", array_bench)


def test_an_array_that_is_mapped_in_place_is_up_to_date_after_a_pull(array_bench, copy):
    array_bench.build("saes")
    copy("push", array_bench)
    laptop = laptop_of(array_bench)
    copy("pull", laptop)
    assert laptop.build("evals") == ["evals/s"]
    assert np.isfinite(laptop.manifest("evals/s")["details"]["metrics"]["fvu"])


def test_a_version_cannot_write_outside_its_folder(array_bench, copy, tmp_path):
    there = Bucket(str(tmp_path / "there"), "push")
    content = b"text"
    manifest = Manifest("saes/s", "", {}, {}, files={"../../../../x": {"size": 4, "digest": digest_bytes(content)}})
    manifest.write(tmp_path)
    listing = (tmp_path / "manifest.json").read_bytes()
    for each in (content, listing):
        there.write(f"pieces/{digest_bytes(each)}.0", each)
    file = File(size=len(listing), digest=digest_bytes(listing))
    there.record(Push(versions=[Version(key="saes/s", name=f"{1:020d}-abcd", manifest=file)]))
    with pytest.raises(StoreError, match="lists files that no build makes"):
        copy("pull", array_bench)
    assert not list(array_bench.root.rglob("x"))


def test_a_push_of_a_later_release_is_refused(array_bench, copy, tmp_path):
    (tmp_path / "there/pushes").mkdir(parents=True)
    (tmp_path / "there/pushes/1.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(PipelineError, match="Upgrade sae-pipeline"):
        copy("pull", array_bench)


def test_a_public_repository_is_refused(array_bench, command, hub):
    array_bench.build("memmaps")
    hub.private = False
    with pytest.raises(ConfigError, match="lab/store is public"):
        command("push", "hf://lab/store", "--project", array_bench.file)
    assert all(method == "GET" for method, _ in hub.requests)
