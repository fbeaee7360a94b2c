import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from sae_pipeline import open_activations
from sae_pipeline.engine.pipeline.maintenance import verify
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DataError, StoreError
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, versions, with_pixels
from sae_pipeline_tests.torch_settings import default_dtype
from testbed import tiny
from testbed.workbench import Workbench


@contextmanager
def writes_fail_beyond(size):
    """A full disk without privileges: the kernel cuts the write short, and fails the next."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_equals_a_clean_build(bench, until="saes"):
    clean = Workbench(bench.root)
    clean.file, clean.store = bench.root / "clean.yaml", bench.root / "clean"
    clean.settings = bench.settings | {"store": "clean"}
    for key in clean.build(until):
        assert bench.manifest(key)["fingerprint"] == clean.manifest(key)["fingerprint"]
    for split in ("train", "val"):
        assert torch.equal(*(open_activations(each.store / "memmaps/px/patches", split)[:] for each in (bench, clean)))


def test_a_full_disk_at_any_stage_keeps_the_last_version_and_the_next_run_finishes(bench):
    with_pixels(bench).build()
    tiny.write_images(bench.root / "images", range(16, 24))
    pipeline = bench.pipeline()
    for key in PIXEL_KEYS:
        before = versions(bench)
        for room in (0, 700):
            with pytest.raises(StoreError, match=f"{key}: .*Free some space"), writes_fail_beyond(room):
                bench.materialize(key)
            assert versions(bench) == before
        assert bench.materialize(key).reason
    assert list(verify(pipeline, Runtime())) == []
    assert_equals_a_clean_build(bench)


def test_two_runs_on_one_store_build_each_asset_once(bench):
    with_pixels(bench)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(bench.build, ["saes", "saes"])
    assert sorted(first + second) == sorted(PIXEL_KEYS[:5])
    assert_equals_a_clean_build(bench)


@pytest.mark.parametrize("change", ["edit", "remove"])
def test_a_file_that_changes_after_it_was_listed_is_never_filed_under_its_old_hash(bench, change):
    with_pixels(bench).build("files")
    victim = bench.root / "images/red/image004.png"
    if change == "edit":
        tiny.write_images(bench.root / "images", [4], size=(64, 33))
    else:
        victim.unlink()
    with pytest.raises(DataError, match=r"image004\.png changed after it was listed"):
        bench.materialize("datasets/images")
    assert set(versions(bench)) == {"files/images"}
    bench.build("memmaps")
    assert_equals_a_clean_build(bench, "memmaps")


def test_a_notebooks_global_torch_settings_change_nothing(image_bench):
    def results():
        image_bench.build(runtime=Runtime(force=True))
        return [
            (image_bench.store / name).read_bytes()
            for name in ("saes/s/sae_weights.safetensors", "evals/s/metrics.json")
        ]

    plain = results()
    with torch.inference_mode(), torch.autocast("cpu"), default_dtype(torch.float64), torch.device("meta"):
        assert results() == plain
        assert not torch.is_grad_enabled()


def test_a_project_edited_between_steps_is_put_right_by_the_next_run(bench):
    with_pixels(bench).build("datasets")
    bench.settings["datasets"]["images"]["val_fraction"] = 0.5
    with pytest.raises(StoreError, match="datasets/images is older than the project file: val_fraction changed"):
        bench.materialize("shards/px")
    assert bench.build("saes") == PIXEL_KEYS[1:5]
    assert_equals_a_clean_build(bench)
