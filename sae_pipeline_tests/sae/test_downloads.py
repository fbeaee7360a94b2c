"""Checkpoints from other people: they run no code, and a broken one is named for what it is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sae_pipeline import load_sae
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.models import zoo
from sae_pipeline_tests.orchestration.projects import SAE, with_arrays

OWN = """
from pathlib import Path

from sae_pipeline import Sae

Path(__file__).with_name("ran").touch()


class Shrink(Sae):
    def activate(self, pre):
        return (pre - pre.topk(self.k + 1).values[..., -1:]).relu()
"""


@pytest.fixture
def download(bench, tmp_path, monkeypatch):
    """The working folder: a checkpoint with its class, a project file that names it, and a store's marker."""
    (bench.root / "theirs.py").write_text(OWN)
    with_arrays(bench, architecture="theirs:Shrink", rows=256).build("saes")
    folder = shutil.copytree(bench.store / "saes/s", tmp_path / "download")
    for file in (bench.root / "theirs.py", bench.file, bench.store / ".store.json"):
        shutil.copy(file, folder)
    monkeypatch.chdir(folder)
    return folder


def test_only_code_that_the_project_or_the_caller_names_is_imported(bench, download):
    with pytest.raises(ConfigError, match=r"needs the code theirs:Shrink.*trust='theirs:Shrink'"):
        load_sae(".")
    assert not (download / "ran").exists()
    assert type(load_sae(bench.store / "saes/s")).__name__ == "Shrink"
    assert type(load_sae(".", trust="theirs:Shrink")).__name__ == "Shrink"


def test_nor_does_a_project_file_above_a_downloaded_checkpoint_count(download, monkeypatch):
    (download / ".store.json").write_text('{"format": 2, "project": "."}')
    shutil.copytree(download, download / "layer1", ignore=shutil.ignore_patterns("*.py", "*.yaml", ".*"))
    monkeypatch.chdir(download / "layer1")
    with pytest.raises(ConfigError, match="needs the code theirs:Shrink"):
        load_sae(".")
    assert not (download / "ran").exists()


@pytest.mark.parametrize("key", ["checkpoint", "init_from"])
def test_a_project_imports_a_checkpoints_class_only_if_it_names_it(bench, download, key):
    (bench.root / "ran").unlink()
    bench.settings["saes"] = {"got": {"data": "a/x", key: download} | (SAE if key == "init_from" else {})}
    with pytest.raises(ConfigError, match="needs the code theirs:Shrink"):
        bench.build("saes")
    assert not (bench.root / "ran").exists()
    bench.settings["saes"]["got"]["architecture"] = "theirs:Shrink"
    assert bench.build("evals") == ["saes/got", "evals/got"]


def test_attaching_imports_no_model_that_only_the_checkpoint_names(text_bench, tmp_path, monkeypatch):
    text_bench.settings["saes"]["s"]["rows"] = 256
    text_bench.build("saes")
    folder = shutil.copytree(text_bench.store / "saes/s", tmp_path / "download", ignore=lambda *_: ["manifest.json"])
    description = json.loads((folder / "cfg.json").read_text())
    description["metadata"]["sae_pipeline"]["sources"]["lm/resid"] |= {"model": "theirs:build", "identity": ""}
    (folder / "cfg.json").write_text(json.dumps(description))
    (folder / "theirs.py").write_text(OWN + zoo.OWN_PARTS)
    monkeypatch.chdir(folder)
    with pytest.raises(ConfigError, match="model needs the code theirs:build"):
        load_sae(".").attach()
    assert not (folder / "ran").exists()


@pytest.fixture
def plain(bench, tmp_path):
    with_arrays(bench, rows=256).build("saes")
    return shutil.copytree(bench.store / "saes/s", tmp_path / "plain", ignore=lambda *_: ["manifest.json"])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_ours", [True, False])
def test_weights_that_are_not_finite_are_refused(plain, value, is_ours):
    tensors = load_file(plain / "sae_weights.safetensors")
    tensors["W_dec"][3, 5] = value
    save_file(tensors, plain / "sae_weights.safetensors")
    if not is_ours:
        description = json.loads((plain / "cfg.json").read_text())
        del description["metadata"]["sae_pipeline"]
        (plain / "cfg.json").write_text(json.dumps(description))
    with pytest.raises(DataError, match=r"plain: \w+ holds NaN or inf"):
        load_sae(plain)


def test_a_git_lfs_pointer_is_named(plain):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    (plain / "sae_weights.safetensors").write_text(pointer)
    with pytest.raises(DataError, match=r"sae_weights\.safetensors is a Git LFS pointer.*git lfs pull"):
        load_sae(plain)
