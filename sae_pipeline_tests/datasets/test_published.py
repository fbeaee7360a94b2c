"""Folders as corpora are published, and nothing passed over in silence."""

import gzip
import io
import json
import shutil
import tarfile
from collections import Counter

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from sae_pipeline import open_activations, open_dataset
from sae_pipeline.config.globs import glob_enters, glob_matches, matching_filter
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.datasets.contents import built, items, paths, plain
from testbed import tiny


def lines(seeds, size=200):
    return "".join(json.dumps({"text": tiny.prose(seed, size)}) + "\n" for seed in seeds)


@pytest.fixture
def folder(text_bench):
    shutil.rmtree(text_bench.root / "text")
    text_bench.settings["datasets"]["text"]["val_fraction"] = 0

    def write(files):
        for name, text in files.items():
            (path := text_bench.root / "text" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())

    return write


@pytest.mark.parametrize("data", ["en/train.json.gz", "train.jsonl", "a.txt.gz"])
def test_cards_and_metadata_are_not_data(text_bench, folder, data):
    folder({data: lines(range(9)), "README.md": "A card.", "dataset_info.json": "{}", "en/LICENSE.txt": "Free."})
    assert paths(built(text_bench)) == {data}
    (notice,) = text_bench.manifest("files/text")["warnings"]
    assert "describe the data: README.md, dataset_info.json, en/LICENSE.txt." in notice
    assert text_bench.checks("files/text")["nothing_passed_over"][0]
    assert paths(built(text_bench, include=["README.md", data])) == {data, "README.md"}


def test_a_readme_among_documents_is_one_of_them(text_bench, folder):
    folder({"README.md": "How to begin.", "guide.md": "How to go on."})
    assert paths(built(text_bench)) == {"README.md", "guide.md"}


def test_every_readable_file_is_read_and_each_build_names_the_others(text_bench, folder, caplog):
    folder({"a.txt": tiny.prose(0), "sub/b.CSV": "text\nHello", "c.json.gz": lines([1]), "d.pdf": "x"})
    assert paths(built(text_bench)) == {"a.txt", "sub/b.CSV", "c.json.gz"}
    (notice,) = make_plan(text_bench.pipeline()).notices
    assert "has no such format: 1 .pdf" in notice
    assert (text_bench.build("datasets"), caplog.messages[-1]) == ([], notice)


def test_a_folder_that_is_mostly_ignored_names_the_suffixes(text_bench, folder):
    folder({"a.txt": "Little.", "b.pdf": "x" * 9000, "c.py": "import this"})
    built(text_bench)
    (warning,) = text_bench.manifest("files/text")["warnings"]
    assert "100% of its bytes are ignored: .pdf (9.0 kB), .py (11 bytes)" in warning
    assert paths(built(text_bench, include="*.py")) == {"c.py"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"path": "text/*.txt"}, "a.txt"),
        ({"path": "text/**/*.txt"}, "a.txt [1]/d.txt drafts/b.txt en/drafts/c.txt"),
        ({"path": "text/e*"}, "en/drafts/c.txt en/e.csv"),
        ({"path": "text/[1]"}, "d.txt"),
        ({"path": "t*/*.txt"}, "text/a.txt"),
        ({"exclude": "drafts/*"}, "a.txt [1]/d.txt en/drafts/c.txt en/e.csv"),
        ({"exclude": ["drafts", "a.*"]}, "[1]/d.txt en/e.csv"),
        ({"include": "en/**", "exclude": "c.txt"}, "en/e.csv"),
    ],
)
def test_globs_and_filters(text_bench, folder, settings, expected):
    folder({name: f"text\n{name}" for name in ("a.txt", "drafts/b.txt", "en/drafts/c.txt", "[1]/d.txt", "en/e.csv")})
    assert paths(built(text_bench, **settings)) == set(expected.split())


def test_patterns():
    assert [glob_matches("a/*/c*", path) for path in ("a/b/c1", "a/b/c/d", "a/c", "a/b/b/c")] == [1, 1, 0, 0]
    assert [glob_enters("a/**/c", path) for path in ("a/", "a/x/y/", "b/")] == [1, 1, 0]
    assert [bool(matching_filter(["a/**/*.txt"], path)) for path in ("a/x.txt", "a/b/c/x.TXT", "b/a/x.txt")] == [
        1,
        1,
        0,
    ]


def test_a_glob_that_finds_nothing_or_reaches_the_store_is_refused(text_bench):
    with pytest.raises(DataError, match=r"text/\*\.csv holds no"):
        built(text_bench, path="text/*.csv")
    with pytest.raises(ConfigError, match="lies inside the raw folder"):
        built(text_bench, path="**/*.txt")


def test_a_bad_record_is_counted_also_when_its_file_is_not_read_again(text_bench, folder):
    folder({"a.jsonl": lines(range(20))})
    whole = items(built(text_bench))
    folder({"a.jsonl": lines(range(20)) + '{"text": "cut'})
    for name in ("empty.txt", "void.txt"):
        folder({name: ""})
        assert items(built(text_bench)) == whole
        manifest = text_bench.manifest("datasets/text")
        assert manifest["details"]["bad_records"] == 1
        assert manifest["warnings"] == ["a.jsonl: skipped 1 bad record: line 21 is not valid JSON"]
    with pytest.raises(DataError, match=r"a\.jsonl: 1 bad record: line 21"):
        built(text_bench, on_bad_file="error")


@pytest.mark.parametrize(
    ("big", "noun"),
    [
        ('[{"text": "%s"' % ("a" * 99_999), "bytes"),
        (lines(range(50)) + "x" * 99_999, "bytes"),
        (lines(range(9)) + "x\n" * 9, "records"),
    ],
    ids=["a file", "a record", "many records"],
)
def test_the_limit_of_a_tenth_is_by_bytes_and_records_too(text_bench, folder, big, noun):
    folder({"big.jsonl": big} | {f"{number}.txt": tiny.prose(number, 100) for number in range(10)})
    with pytest.raises(DataError, match=rf"(?s){noun} are unreadable.*big\.jsonl"):
        built(text_bench)


def test_copies_with_other_trailing_whitespace_stay_on_one_side(text_bench, folder, tokenizer):
    for seed in range(40):
        text = tiny.prose(seed, 60).strip()
        folder({f"{seed}-{at}.txt": text + end for at, end in enumerate(("", "\n", " \t\n\n", "\u3000"))})
    train, val = (
        {path.partition("-")[0] for path, _ in pairs} for pairs in built(text_bench, val_fraction=0.5).values()
    )
    assert (len(train | val), train & val) == (40, set())


@pytest.mark.parametrize(("before", "after"), [(130_000, 132_000), (300, 70_000)])
def test_appending_rows_to_an_array_moves_none_across_the_split(bench, before, after):
    bench.settings = {"activations": {"x": {"arrays": {"a": "a.npy"}, "val_fraction": 0.3}}}
    held_out = []
    for rows in (before, after):
        np.save(bench.root / "a.npy", np.arange(rows, dtype="f4")[:, None])
        bench.build("memmaps")
        numbers = open_activations(bench.store / "memmaps/x/a", "val")[:].flatten()
        assert len(numbers) == pytest.approx(0.3 * rows, rel=0.25)
        held_out.append(numbers[numbers < before].tolist())
    assert held_out[0] == held_out[1]


def test_text_or_ids_that_start_with_a_bos_get_no_second(text_bench, folder, tokenizer):
    text = tiny.prose(0, 400)
    ids = tokenizer(text)["input_ids"]
    found = []
    for record in ({"text": text}, {"text": tokenizer.bos_token + text}, {"input_ids": ids}, {"tokens": [0, *ids]}):
        folder({"a.jsonl": json.dumps(record)})
        found.append(items(built(text_bench)))
    assert found == found[:1] * 4


def test_the_tokenizer_is_the_models_and_stays_when_another_joins(text_bench):
    named = built(text_bench)
    del text_bench.settings["datasets"]["text"]["tokenizer"]
    assert (text_bench.build("datasets"), built(text_bench)) == ([], named)
    sets, other = text_bench.settings["activations"], tiny.save_gpt2(text_bench.root / "other")
    text_bench.settings["activations"] = {"first": sets["lm"] | {"model": other}} | sets
    tiny.save_tokenizer(other, 300)
    assert text_bench.build("datasets") == []
    with pytest.raises(ConfigError, match="give each vocabulary a dataset of its own"):
        text_bench.build("shards")
    text_bench.settings |= {"activations": {}, "saes": {}}
    with pytest.raises(ConfigError, match=r"datasets\.text\.tokenizer: this key is required"):
        text_bench.write()


def labelled(bench, **changes):
    built(bench, "images", **changes)
    splits = [open_dataset(bench.store / "datasets/images", split) for split in ("train", "val")]
    return [Counter((data.origin(at).label, plain(data[at])) for at in range(len(data))) for data in splits]


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as tar:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


@pytest.fixture
def pictures(image_bench):
    return [(path.parent.name, path.read_bytes()) for path in sorted(image_bench.root.glob("images/*/*"))]


@pytest.mark.parametrize("form", ["cls", "json", "folders", "parquet"])
def test_packed_pictures_keep_their_labels(image_bench, pictures, form):
    expected, packed = labelled(image_bench), image_bench.root / "packed"
    members = {
        "cls": lambda at, label, data: [(f"{at}.cls", label.encode()), (f"{at}.png", data), (f"{at}.mask.png", b"")],
        "json": lambda at, label, data: [
            (f"./{at}.png", data),
            (f"./{at}.json", json.dumps({"label": label}).encode()),
        ],
        "folders": lambda at, label, data: [(f"train/{label}/v1.{at}.png", data), (f"train/{label}/._{at}.png", b"")],
    }
    packed.mkdir()
    if form == "parquet":
        features = {"info": {"features": {"label": {"names": ["blue", "red"], "_type": "ClassLabel"}}}}
        rows = [{"image": {"bytes": data, "path": None}, "label": int(label == "red")} for label, data in pictures]
        parquet.write_table(
            pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)}), packed / "0.parquet"
        )
    else:
        write_tar(packed / "0.tgz", [each for at, pair in enumerate(pictures) for each in members[form](at, *pair)])
        parquet.write_table(pyarrow.table({"caption": ["beside a tar"]}), packed / "0.parquet")
    assert labelled(image_bench, path="packed") == expected
    assert image_bench.manifest("datasets/images")["work"]["computed"] == 0
    next(packed.iterdir()).with_name("README.md").touch()
    assert labelled(image_bench, on_bad_file="error") == expected
    image_bench.build("memmaps")
    assert {open_activations(image_bench.store / "memmaps/vit/late").origin(at).label for at in range(0, 200, 16)} == {
        "red",
        "blue",
    }


def test_a_bad_picture_in_a_tar_costs_only_itself_and_a_cut_tar_is_noticed(image_bench, pictures):
    path = image_bench.root / "packed/0.tar"
    write_tar(path, [("bad.png", b"no picture"), *((f"{at}.png", data) for at, (_, data) in enumerate(pictures))])
    assert sum(split.total() for split in labelled(image_bench, path="packed")) == 24
    assert "1 bad record: in bad.png, it is not a JPEG" in image_bench.manifest("datasets/images")["warnings"][0]
    with tarfile.open(path) as tar:
        boundary = tar.getmembers()[-1].offset
    for size in (boundary + 600, boundary + 100, boundary):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(DataError, match=r"0\.tar: it is (cut short|not a whole tar)"):
            labelled(image_bench)


def test_split_folders_give_the_holdout_and_the_classes(image_bench):
    tiny.write_images(image_bench.root / "net/train", range(8))
    tiny.write_images(image_bench.root / "net/val", range(8, 12))
    found = labelled(image_bench, path="net", val_fraction=0.05)
    assert [Counter(label for label, _ in split) for split in found] == [{"red": 4, "blue": 4}, {"red": 2, "blue": 2}]
    assert labelled(image_bench, val_fraction=0) == [found[0] + found[1], Counter()]


def test_avif(image_bench):
    (image_bench.root / "new").mkdir()
    Image.new("RGB", (40, 40), (200, 40, 90)).save(image_bench.root / "new/a.avif")
    built(image_bench, "images", path="new", val_fraction=0)
    pixels = open_dataset(image_bench.store / "datasets/images")[0][8]
    assert pixels.float().mean((1, 2)).tolist() == pytest.approx([200, 40, 90], abs=3)


@pytest.mark.slow
def test_the_published_samples(bench, data_dir):
    def read(kind, form, **more):
        bench.settings = {
            "datasets": {"d": {"kind": kind, "path": data_dir / "forms" / kind / form, "val_fraction": 0, **more}}
        }
        return sorted(items(built(bench, "d"))["train"])

    gpt2, chat = {"tokenizer": "openai-community/gpt2"}, {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    for form in ("csv", "cut-last-line", "download", "json-lines", "token-ids", "zstd"):
        assert read("text", form, **gpt2) == read("text", "clean", **gpt2), form
    assert read("chat", "messages", **chat) == read("chat", "sharegpt", **chat)
    for form in ("parquet", "split-folders", "tars"):
        assert read("images", form) == read("images", "clean"), form
