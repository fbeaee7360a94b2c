"""A fault of the machine is never stored as a fact about a file."""

import errno
import gzip
import json
import os

import pyarrow
import pytest
from pyarrow import parquet

from sae_pipeline.engine.files import scan
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DataError
from sae_pipeline_tests.datasets.contents import contents
from sae_pipeline_tests.disk_faults import fail_reads
from testbed import tiny


def failing_for(name, function, number):
    def call(path, *arguments, **options):
        if str(path).endswith(name):
            raise OSError(number, os.strerror(number), str(path))
        return function(path, *arguments, **options)

    return call


def assert_read_on_the_next_build(bench, name, file):
    key = f"datasets/{name}"
    bench.build("memmaps")
    (skipped,) = bench.manifest(key)["skipped"]
    assert skipped["path"].endswith(file)
    assert "Input/output error" in skipped["reason"]
    assert make_plan(bench.pipeline()).reasons[key] == "some files could not be read last time"
    assert [built.split("/")[0] for built in bench.build("memmaps")] == ["datasets", "shards", "memmaps"]
    assert (bench.manifest(key)["skipped"], bench.build("memmaps")) == ([], [])
    repaired = bench.manifest(key)["fingerprint"], contents(bench.store / key)
    bench.build("datasets", Runtime(force=True))
    assert repaired == (bench.manifest(key)["fingerprint"], contents(bench.store / key))


@pytest.mark.parametrize("file", ["one.txt", "one.jsonl", "one.parquet"])
def test_text_is_read_again_after_a_passing_error(text_bench, monkeypatch, file):
    path, text = text_bench.root / "text" / file, tiny.prose(50, 200)
    if file.endswith("parquet"):
        parquet.write_table(pyarrow.table({"text": [text]}), path)
        real = parquet.ParquetFile
        calls = iter([failing_for("", real, errno.EIO)])
        monkeypatch.setattr(parquet, "ParquetFile", lambda *args, **options: next(calls, real)(*args, **options))
    else:
        path.write_text(json.dumps({"text": text}))
        fail_reads(monkeypatch, file)
    assert_read_on_the_next_build(text_bench, "text", file)


def test_a_picture_is_read_again_after_a_passing_error(image_bench, monkeypatch):
    fail_reads(monkeypatch, "image003.png")
    assert_read_on_the_next_build(image_bench, "images", "image003.png")


def test_a_damaged_file_is_not_tried_at_every_build(text_bench):
    (text_bench.root / "text/cut.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 99)[:-12])
    text_bench.build("datasets")
    assert (len(text_bench.manifest("datasets/text")["skipped"]), text_bench.build("datasets")) == (1, [])


def test_a_file_that_could_not_be_hashed_is_read_on_the_next_build(text_bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scan, "digest_file", failing_for("text003.txt", scan.digest_file, errno.EIO))
        text_bench.build("datasets")
    assert [file["path"] for file in text_bench.manifest("datasets/text")["skipped"]] == ["text003.txt"]
    assert text_bench.build("datasets") == ["files/text", "datasets/text"]
    assert text_bench.manifest("datasets/text")["skipped"] == []


def test_a_model_is_not_identified_without_one_of_its_files(text_bench, monkeypatch):
    monkeypatch.setattr(scan, "digest_file", failing_for("model.safetensors", scan.digest_file, errno.EIO))
    with pytest.raises(DataError, match=r"activations\.lm\.model: cannot read .*model\.safetensors: Input/output"):
        text_bench.build("shards")


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENAMETOOLONG, errno.EIO], ids=errno.errorcode.get)
def test_a_file_that_cannot_be_looked_at_is_a_bad_file_by_name(text_bench, monkeypatch, number):
    monkeypatch.setattr(os, "stat", failing_for("text003.txt", os.stat, number))
    text_bench.build("datasets")
    reason = f"cannot be read ({os.strerror(number)})"
    assert text_bench.manifest("datasets/text")["skipped"] == [{"path": "text003.txt", "reason": reason}]
    text_bench.settings["datasets"]["text"]["on_bad_file"] = "error"
    with pytest.raises(DataError, match=r"text003\.txt: cannot be read"):
        text_bench.build("datasets")


@pytest.mark.parametrize("last", ["file", "folder"])
def test_a_path_that_is_too_long_is_named(text_bench, monkeypatch, last):
    monkeypatch.chdir(text_bench.root / "text")
    while len(os.getcwd()) < os.pathconf(".", "PC_PATH_MAX") - 200:
        os.mkdir("d" * 150)
        os.chdir("d" * 150)
    name = "n" * 240 + ".txt"
    os.mkdir(name) if last == "folder" else os.close(os.open(name, os.O_CREAT))
    os.chdir(text_bench.root)
    text_bench.settings["datasets"]["text"]["on_bad_file"] = "error"
    with pytest.raises(DataError, match=rf"{name}: .*File name too long"):
        text_bench.build("datasets")
