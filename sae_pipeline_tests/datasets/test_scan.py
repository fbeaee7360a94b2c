import json
import os
from pathlib import Path

import pytest
import xxhash

from sae_pipeline.engine.files import scan
from sae_pipeline.errors import DataError


@pytest.fixture
def raw(bench):
    bench.settings = {"datasets": {"d": {"kind": "text", "path": "raw", "tokenizer": "unused"}}}
    (bench.root / "raw").mkdir()
    return bench.root / "raw"


@pytest.fixture
def reads(monkeypatch):
    names, digest_file = [], scan.digest_file
    monkeypatch.setattr(scan, "digest_file", lambda path: names.append(Path(path).name) or digest_file(path))
    return names


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(name))


def listing(bench):
    bench.build(until="files")
    return {
        file["path"]: file for file in map(json.loads, (bench.store / "files/d/files.jsonl").read_text().splitlines())
    }


def test_odd_names_are_listed_in_order_with_their_hashes_and_read_once(bench, raw, reads):
    names = [
        "a.txt",
        "a/b.txt",
        "a-b/c.MD",
        "a b/é ü.txt",
        "{0..9}#?;%.txt",
        "new\nline.txt",
        "日本.TXT",
        "x.txt/y.txt",
    ]
    names.append(os.fsdecode(b"caf\xe9.txt"))
    write(raw, *names)
    expected = [(name, xxhash.xxh3_128_hexdigest(os.fsencode(name))) for name in sorted(names)]
    assert [(name, file["digest"]) for name, file in listing(bench).items()] == expected
    assert bench.build(until="files") == []
    assert len(reads) == len(names)


def test_only_changed_files_are_read_again(bench, raw, reads):
    write(raw, "a.txt", "b.txt", "c.txt", "d.txt")
    before = listing(bench)
    reads.clear()
    status = (raw / "c.txt").stat()
    (raw / "c.txt").write_text("other")
    os.utime(raw / "c.txt", ns=(status.st_atime_ns, status.st_mtime_ns))  # same size and time, as after `cp -p`
    (raw / "a.txt").unlink()
    write(raw, "b/new.txt")
    after = listing(bench)
    assert reads == ["new.txt", "c.txt"]
    assert list(after) == ["b.txt", "b/new.txt", "c.txt", "d.txt"]
    assert after["c.txt"]["digest"] != before["c.txt"]["digest"]
    assert bench.manifest("files/d")["work"] == {"computed": 2, "reused": 2}


def test_touching_a_file_or_losing_the_cache_rebuilds_nothing(bench, raw):
    write(raw, "a.txt")
    bench.build(until="files")
    (raw / "a.txt").touch()
    assert bench.build(until="files") == []
    (cache,) = (bench.store / ".cache").rglob("*.jsonl")
    cache.write_text("[damaged")
    assert bench.build(until="files") == []


def test_litter_is_passed_over(bench, raw):
    write(raw, "a.txt", ".DS_Store", "._a.txt", "__MACOSX/a.txt", ".ipynb_checkpoints/a-checkpoint.txt")
    write(raw, "Thumbs.db", "~$a.txt", ".git/x.txt", "a.txt~", "notes.pdf")
    os.mkfifo(raw / "pipe.txt")
    assert list(listing(bench)) == ["a.txt"]
    assert bench.manifest("files/d")["details"]["ignored"] == 2


def test_links_are_followed_but_never_upwards(bench, raw):
    write(bench.root, "raw/a.txt", "elsewhere/b.txt")
    targets = {"file.txt": "../elsewhere/b.txt", "folder": "../elsewhere", "loop": ".", "up": "..", "gone.txt": "none"}
    for name, target in targets.items():
        (raw / name).symlink_to(target)
    files = listing(bench)
    assert list(files) == ["a.txt", "file.txt", "folder/b.txt", "gone.txt"]
    assert "broken link" in files["gone.txt"]["error"]
    assert bench.build(until="files") == []


def test_a_folder_that_is_empty_or_gone_leaves_the_last_listing(bench, raw):
    write(raw, "a.txt")
    bench.build(until="files")
    before = bench.manifest("files/d")
    (raw / "a.txt").unlink()
    with pytest.raises(DataError, match=r"datasets\.d: .*raw holds no \.txt"):
        bench.build(until="files")
    raw.rmdir()
    with pytest.raises(DataError, match=r"datasets\.d: cannot open .*raw"):
        bench.build(until="files")
    os.mkfifo(raw)
    with pytest.raises(DataError, match="raw is a pipe"):
        bench.build(until="files")
    assert bench.manifest("files/d") == before
