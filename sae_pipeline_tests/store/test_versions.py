import json
import logging
import shutil
import subprocess
import sys

import pytest
from filelock import Timeout

from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.manifest import Manifest, NewerFormatError
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import StoreError

KEY = "evals/a"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def publish(store, text):
    with Draft(store, Manifest(KEY, text, {}, {})) as draft:
        (draft.folder / "data").write_text(text)
        draft.publish().close()
    retention.prune(store, KEY, retention.newest_earlier(store, KEY, 1))


def versions(store):
    return [path.read_text() for path in sorted(store.versions(KEY).glob("*/data"))]


def test_an_open_version_outlives_newer_ones(store):
    publish(store, "1")
    reader = Artifact(store.path(KEY))
    for text in "234":
        publish(store, text)
    assert reader.checked("data").read_text() == "1"
    assert versions(store) == ["1", "3", "4"]
    reader.close()
    publish(store, "5")
    assert versions(store) == ["4", "5"]


def test_a_killed_builder_leaves_the_last_version_and_frees_its_lock(store):
    publish(store, "good")
    script = f"""
import logging, os, pathlib
from sae_pipeline.engine.store.draft import Draft, Manifest, Store
store = Store(pathlib.Path({str(store.root)!r}))
with store.lock({KEY!r}, logging.getLogger()), Draft(store, Manifest({KEY!r}, "new", {{}}, {{}})) as draft:
    (draft.folder / "half").write_text("x")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert (store.path(KEY) / "data").read_text() == "good"
    with store.file_lock(KEY).acquire(timeout=0):
        publish(store, "next")
    assert list(store.require(KEY).manifest.files) == ["data"]


def test_one_builder_at_a_time(store):
    with store.lock(KEY, logging.getLogger()), pytest.raises(Timeout):
        store.file_lock(KEY).acquire(timeout=0)


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_copy_stands_alone(store, tmp_path, symlinks):
    publish(store, "1")
    copy = Store(shutil.copytree(store.root, tmp_path / "copy", symlinks=symlinks))
    shutil.rmtree(store.root)
    reader = copy.require(KEY)
    assert reader.checked("data").read_text() == "1"
    publish(copy, "2")
    assert (copy.path(KEY) / "data").read_text() == "2"


def test_a_newer_format_is_refused_and_never_built_over(store, tmp_path):
    publish(store, "1")
    path = store.path(KEY) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(NewerFormatError, match=r"has format 3.*Upgrade"):
        publish(store, "2")
    (store.root / ".store.json").write_text('{"format": 3}')
    with pytest.raises(NewerFormatError):
        store.mark(tmp_path / "sae.yaml")


def test_damage_is_named(store):
    publish(store, "123")
    (store.path(KEY) / "data").write_text("124")
    with pytest.raises(StoreError, match="data has changed bytes"):
        store.require(KEY).checked("data")
    (store.path(KEY) / "data").write_text("1")
    assert store.known_damage(store.require(KEY)) == {"data"}
    path = store.path(KEY) / "manifest.json"
    path.write_text(path.read_text().replace('"123"', '"999"'))
    with pytest.raises(StoreError, match=r"manifest\.json is damaged"):
        Artifact(store.path(KEY))


def test_a_pin_is_resolved_once(store):
    assert store.pin(["revision", "m"], lambda: "first") == "first"
    assert Store(store.root).pin(["revision", "m"], lambda: "second") == "first"
