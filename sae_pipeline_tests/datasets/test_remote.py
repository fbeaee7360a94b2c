"""Files in a bucket, on the hub and on the web, each served on loopback."""

import gzip
import itertools
import json
import shutil
import sys

import pyarrow
import pytest
from pyarrow import parquet

from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.errors import DataError
from sae_pipeline_tests.datasets.contents import built, contents, paths
from testbed import tiny

SECRET = "s3cr3t"


def publish(folder, size=300):
    (folder / "en").mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text("A card.")
    for file in range(5):
        texts = [tiny.prose(10 * file + at, size) for at in range(10)]
        if file:
            lines = "\n".join(json.dumps({"text": text}) for text in texts)
            (folder / f"en/{file}.json.gz").write_bytes(gzip.compress(lines.encode()))
        else:
            parquet.write_table(
                pyarrow.table({"text": texts}), folder / "0.parquet", row_group_size=2, compression=None
            )
    return folder


def local(bench, folder):
    found = built(bench, path=folder, include=["*.parquet", "*.gz"])
    shutil.rmtree(bench.store)
    bench.settings["datasets"]["text"]["include"] = []
    return found


def assert_no_secret(bench, *said):
    stored = (path.read_bytes() for path in bench.store.rglob("*") if path.is_file())
    assert not any(SECRET.encode() in content for content in (*stored, *(text.encode() for text in said)))


@pytest.fixture
def bucket(monkeypatch, tmp_path, web):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    variables |= {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    made = boto3.Session().resource("s3").create_bucket(Bucket="corpus")
    yield made
    made.objects.delete()
    server.stop()


def upload(bucket, folder):
    for path in folder.rglob("*"):
        key = f"data/{path.relative_to(folder)}"
        bucket.put_object(Key=f"{key}/") if path.is_dir() else bucket.put_object(Key=key, Body=path.read_bytes())


def test_a_bucket(text_bench, bucket, tmp_path):
    upload(bucket, folder := publish(tmp_path / "corpus"))
    expected = local(text_bench, folder)
    assert built(text_bench, path="s3://corpus/data") == expected
    assert make_plan(text_bench.pipeline()).reasons.keys().isdisjoint({"files/text", "datasets/text"})
    bucket.Object("data/en/1.json.gz").delete()
    bucket.put_object(Key="data/en/2.json.gz", Body=gzip.compress(b'{"text": "New."}'))
    assert paths(built(text_bench)) == paths(expected) - {"en/1.json.gz"}
    assert text_bench.manifest("datasets/text")["work"]["computed"] == 1
    assert paths(built(text_bench, path="s3://corpus/data/*/[34]*", val_path="s3://corpus/data/0.parquet")) == {
        "en/3.json.gz",
        "en/4.json.gz",
        "0.parquet",
    }
    with pytest.raises(DataError, match=r"datasets\.text\.path: cannot read s3://absent/data \(FileNotFoundError"):
        built(text_bench, path="s3://absent/data")
    assert_no_secret(text_bench)


def test_pictures_in_a_bucket_are_split_as_local_ones(image_bench, bucket):
    upload(bucket, image_bench.root / "images")
    expected = built(image_bench, "images")
    shutil.rmtree(image_bench.store)
    assert built(image_bench, "images", path="s3://corpus/data/") == expected


def test_the_hub_is_pinned_to_a_commit_and_a_tick_asks_it_nothing(text_bench, hub):
    expected = local(text_bench, publish(hub.folder / hub.commit))
    assert built(text_bench, path="hf://datasets/lab/corpus") == expected
    assert text_bench.manifest("files/text")["details"]["commits"] == {"path": "a" * 40}
    shutil.copytree(hub.folder / hub.commit, hub.folder / ("b" * 40), ignore=shutil.ignore_patterns("1.*"))
    hub.commit, hub.requests = "b" * 40, []
    assert (make_plan(text_bench.pipeline()).errors, text_bench.build("datasets"), hub.requests) == ({}, [], [])
    assert paths(built(text_bench, path="hf://datasets/lab/corpus@main")) == paths(expected) - {"en/1.json.gz"}
    assert not [path for _, path in hub.requests if "/resolve/" in path]
    assert paths(built(text_bench, path="hf://datasets/lab/corpus/en/1.json.gz")) == {"1.json.gz"}


def test_a_page_that_fails_is_never_the_end_of_a_listing(text_bench, hub):
    publish(hub.folder / hub.commit)
    hub.failure = lambda method, path: 403 if "/en?page" in path else None
    with pytest.raises(DataError, match=r"cannot read hf://datasets/lab/corpus/en/: .*403"):
        built(text_bench, path="hf://datasets/lab/corpus")
    answers = iter([None, 503, None, 429])
    hub.failure = lambda method, path: next(answers, None)
    assert len(paths(built(text_bench))) == 5


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_folder_that_fails_now_and_then(text_bench, web, ranges):
    expected = local(text_bench, publish(web.folder / "corpus", 40_000))
    answers = itertools.cycle([None, None, 503, None, None, None, None, "cut", None, None, None, None, 429])
    web.ranges, web.failure = ranges, lambda method, path: next(answers)
    assert built(text_bench, path=f"{web.url}/corpus/") == expected
    web.failure, web.requests = lambda method, path: None, []
    assert text_bench.build("datasets") == []
    assert all(path.endswith("/") for method, path in web.requests if method == "GET")


@pytest.mark.parametrize("failing", ["HEAD GET", "GET"])
def test_an_outage_loses_nothing_and_shows_no_secret(text_bench, web, failing):
    path = publish(web.folder) / "0.parquet"
    url = f"{web.url.replace('//', f'//me:{SECRET}@')}/0.parquet?signature={SECRET}"
    before = built(text_bench, path=url)
    parquet.write_table(pyarrow.table({"text": [tiny.prose(100, 1500), tiny.prose(101, 1500)]}), path)
    web.failure = lambda method, path: 503 if method in failing else None
    with pytest.raises(DataError, match=rf"cannot read {web.url}/0\.parquet .*503") as raised:
        built(text_bench)
    assert contents(text_bench.store / "datasets/text") == before
    assert_no_secret(text_bench, str(raised.value))
    web.failure = lambda method, path: None
    assert built(text_bench) != before
    assert text_bench.manifest("datasets/text")["details"]["units"] == 2


def test_a_file_that_changes_after_it_was_listed(text_bench, web):
    (web.folder / "a.txt").write_text(tiny.prose(0))
    text_bench.settings["datasets"]["text"]["path"] = f"{web.url}/a.txt"
    text_bench.build("files")
    (web.folder / "a.txt").write_text(tiny.prose(0).upper())
    with pytest.raises(DataError, match=r"a\.txt changed after it was listed"):
        text_bench.materialize("datasets/text")


def test_a_cap_downloads_little(text_bench, web):
    text = tiny.prose(0, 500_000)
    with (web.folder / "a.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": f"{at} {text[at : at + 999]}"}) + "\n" for at in range(20_000))
    built(text_bench, path=f"{web.url}/a.jsonl", max_tokens=10_000)
    assert web.sent < 1_000_000


def test_a_missing_driver_names_its_extra(text_bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(DataError, match=r"Install `sae-pipeline\[http\]`"):
        built(text_bench, path="http://127.0.0.1:9/a.txt")
    with pytest.raises(DataError, match="no driver for s4://"):
        built(text_bench, path="s4://corpus")
