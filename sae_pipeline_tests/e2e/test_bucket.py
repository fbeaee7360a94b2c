"""`push` and `pull` as real commands, against MinIO on loopback."""

import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request

import boto3
import numpy as np
import pytest

from sae_pipeline_tests.e2e.processes import BIN, free_port, listens, run, serving, wait_for
from sae_pipeline_tests.store.test_copies import laptop_of

pytestmark = pytest.mark.slow
URL = "s3://lab/project"


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The bucket `lab`, with the environment set to reach it."""
    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server")
    port = free_port()
    variables = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy-secret", "EC2_METADATA_DISABLED": "true"}
    variables |= {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    own = {"MINIO_ROOT_USER": "dummy", "MINIO_ROOT_PASSWORD": "dummy-secret", "MINIO_UPDATE": "off"}
    own |= {"MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "HOME": str(tmp_path)}
    server = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", tmp_path / "minio"]
    with serving(server, tmp_path / "minio.log", env=os.environ | own):
        wait_for(lambda: listens(port))
        yield boto3.Session().resource("s3").create_bucket(Bucket="lab")


def command(verb, bench):
    return [BIN / "sae-pipeline", verb, URL, "--project", bench.write().file]


def killed_then_twice_at_once(arguments, has_begun):
    with subprocess.Popen(arguments) as first:
        wait_for(has_begun, lambda _: time.sleep(0.01))
        first.kill()
    assert first.returncode == -9
    both = [subprocess.Popen(arguments) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0]


def test_copies_survive_a_kill_and_each_other(array_bench, s3):
    rows = np.random.default_rng(0).standard_normal((160_000, 256), np.float32)
    np.save(array_bench.root / "rows.npy", np.asfortranarray(rows))  # which the store must copy, in three pieces
    array_bench.settings["saes"]["s"] |= {"rows": 1280, "eval_rows": 512, "report_rows": 512, "rare_rows": 0}
    array_bench.build()
    killed_then_twice_at_once(command("push", array_bench), lambda: list(s3.objects.limit(1)))
    stored = {each.key: each.last_modified for each in s3.objects.all()}
    assert any(key.endswith(".1") for key in stored)
    assert "Nothing was missing" in run(command("push", array_bench))
    assert {each.key: each.last_modified for each in s3.objects.all()} == stored
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/lab/{min(stored)}")

    laptop = laptop_of(array_bench)
    killed_then_twice_at_once(command("pull", laptop), lambda: list(laptop.store.glob(".work/memmaps/*/*/pulling/*")))
    assert "Everything is up to date" in run([BIN / "sae-pipeline", "plan"], laptop.root)
    assert "Every artifact is sound" in run([BIN / "sae-pipeline", "verify"], laptop.root)

    code = (
        f"import sae_pipeline as p; print(p.load_sae('{URL}/saes/s').latents, len(p.open_features('{URL}/features/s')))"
    )
    assert run([sys.executable, "-c", code]).split()[-2:] == ["64", "64"]


def test_wrong_credentials_and_a_missing_bucket_are_explained(array_bench, s3):
    array_bench.build("memmaps")
    said = run(command("push", array_bench), env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, succeeds=False)
    assert "push: cannot read s3://lab/project/pushes" in said
    assert "your credentials" in said
    s3.delete()
    assert "push: cannot write s3://lab/project/pieces/" in run(command("push", array_bench), succeeds=False)
