import gzip
import json
import shutil
from collections import Counter

import litdata
import pytest
from PIL import Image

from sae_pipeline import open_dataset
from sae_pipeline.datasets.text.windows import TextDecoder
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError, DataError, StoreError
from sae_pipeline.stages import pipeline_of
from sae_pipeline_tests.datasets.contents import built, contents, plain
from testbed import tiny
from testbed.workbench import Workbench


def raw_files(bench, name):
    return sorted(path for path in (bench.root / name).rglob("*") if path.is_file())


def add(bench, name, seeds):
    (tiny.write_texts if name == "text" else tiny.write_images)(bench.root / name, seeds)


def stock(path):
    return Counter(plain(item) for item in litdata.StreamingDataset(str(path)))


def test_windows_hold_every_token_once(text_bench, tokenizer):
    tiny.write_texts(text_bench.root / "text", [0], size=60_000)
    found = built(text_bench, val_fraction=0)
    assert found["val"] == []
    assert text_bench.manifest("datasets/text")["details"]["units"] > 13
    assert all(window[0] == tokenizer.bos_token_id and 1 < len(window) <= 32 for _, window in found["train"])
    for number, path in enumerate(raw_files(text_bench, "text")):
        tokens = [token for origin, window in found["train"] if origin == path.name for token in window[1:]]
        expected = tokenizer(path.read_text())["input_ids"]
        assert tokens == expected if number else Counter(tokens) == Counter(expected)  # passages come in hash order


def test_a_tokenizers_own_template_frames_windows(text_bench):
    from transformers import BertTokenizer

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "."])}
    BertTokenizer(vocab=vocabulary).save_pretrained(text_bench.root / "bert")
    assert {(window[0], window[-1]) for _, window in built(text_bench, tokenizer="bert")["train"]} == {(2, 3)}
    with pytest.raises(ConfigError, match="Raise `context`"):
        built(text_bench, context=2)


def test_images_keep_their_label(image_bench):
    Image.new("RGB", (9, 5), (1, 2, 3)).save(image_bench.root / "images/top é.PNG")
    built(image_bench, "images", val_fraction=0)
    data = open_dataset(image_bench.store / "datasets/images")
    assert Counter(data.origin(n).label for n in range(len(data))) == {"red": 12, "blue": 12, None: 1}
    (item,) = (data[n] for n in range(len(data)) if data.origin(n).path == "top é.PNG")
    assert {size: pixels.tolist() for size, pixels in item.items()} == {
        size: [[[value] * size] * size for value in (1, 2, 3)] for size in (8, 32)
    }


def test_an_incremental_build_equals_a_clean_one(either):
    bench, name = either
    before = built(bench, name)
    assert bench.build(until="datasets") == []
    removed, edited = raw_files(bench, name)[:2]
    removed.unlink()
    edited.write_text("New text.") if name == "text" else Image.new("RGB", (8, 8)).save(edited)
    add(bench, name, range(50, 54))
    after = built(bench, name)
    old, new = ({item: split for split in found for _, item in found[split]} for found in (before, after))
    assert all(new[item] == old[item] for item in new.keys() & old.keys())
    changed = [path for split in after.values() for path, _ in split if "05" in path[-7:-5] or edited.name in path]
    assert bench.manifest(f"datasets/{name}")["work"]["computed"] == len(changed)
    for split in ("train", "val"):  # stock readers see whole segments, so these hold no deleted data
        assert stock(bench.store / "datasets" / name / split) == Counter(item for _, item in after[split])
    fingerprint = bench.manifest(f"datasets/{name}")["fingerprint"]
    shutil.rmtree(bench.store)
    bench.settings["segment_mb"] = 0.01
    bench.build(until="datasets", runtime=Runtime(workers=1))
    assert contents(bench.store / "datasets" / name) == after
    assert bench.manifest(f"datasets/{name}")["fingerprint"] == fingerprint


def test_renames_duplicates_and_a_new_split_compute_nothing(either):
    bench, name = either
    before = built(bench, name)
    chunks = {path.stat().st_ino for path in (bench.store / "datasets" / name).glob("*/*.bin")}
    first, second = raw_files(bench, name)[:2]
    old, new = first.relative_to(bench.root / name).as_posix(), f"renamed{first.suffix}"
    first.rename(bench.root / name / new)
    shutil.copy(second, bench.root / name / f"zz{second.suffix}")
    expected = {split: [(path.replace(old, new), item) for path, item in before[split]] for split in before}
    assert built(bench, name) == expected
    manifest = bench.manifest(f"datasets/{name}")
    assert (manifest["work"]["computed"], manifest["details"]["duplicates"]) == (0, 1)
    assert {path.stat().st_ino for path in (bench.store / "datasets" / name).glob("*/*.bin")} == chunks
    assert set(built(bench, name, val_fraction=0.6)["val"]) > set(expected["val"])
    assert bench.manifest(f"datasets/{name}")["work"]["computed"] == 0


def test_a_new_context_tokenizes_again(text_bench):
    built(text_bench)
    assert max(len(window) for _, window in built(text_bench, context=16)["train"]) == 16


def test_what_is_under_val_path_is_validation_only(text_bench):
    tiny.write_texts(text_bench.root / "held", [0, 99])
    found = built(text_bench, val_path="held")
    assert {path for path, _ in found["val"]} == {"text000.txt", "text099.txt"}
    assert {path for path, _ in found["train"]} == {f"text{n:03d}.txt" for n in range(1, 12)}
    with pytest.raises(DataError, match="none is left to train on"):
        built(text_bench, val_path="text")


def test_a_failed_build_keeps_the_last_version_and_its_finished_segments(text_bench, monkeypatch):
    text_bench.settings["segment_mb"] = 0.0005
    before = built(text_bench)
    tiny.write_texts(text_bench.root / "text", range(100, 135), size=300)
    make, batches = TextDecoder.make, []

    def interrupted_once(self, passages):
        batches.append(len(passages))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return make(self, passages)

    monkeypatch.setattr(TextDecoder, "make", interrupted_once)
    monkeypatch.setattr(TextDecoder, "batch_pieces", 32)
    with pytest.raises(KeyboardInterrupt):
        text_bench.build(until="datasets", runtime=Runtime(workers=1))
    assert contents(text_bench.store / "datasets/text") == before
    after = built(text_bench)
    assert batches[:2] == [32, 3]
    assert batches[2] <= 3 + 2  # and at most one passage in each split's open segment
    assert len({path for split in after.values() for path, _ in split}) == 12 + 35


def test_an_open_reader_keeps_its_version(text_bench):
    before = built(text_bench)
    reader = open_dataset(text_bench.store / "datasets/text")
    for context in (8, 9, 10):
        built(text_bench, context=context)
    assert [(reader.origin(n).path, plain(reader[n])) for n in range(len(reader))] == before["train"]


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_moved_project_is_up_to_date(text_bench, tmp_path, symlinks):
    before = built(text_bench)
    moved = Workbench(shutil.copytree(text_bench.root, tmp_path / "moved", symlinks=symlinks))
    moved.settings = text_bench.settings
    shutil.rmtree(text_bench.root)
    assert moved.build(until="datasets") == []
    assert contents(moved.store / "datasets/text") == before
    add(moved, "text", [50])
    built(moved)
    assert moved.manifest("datasets/text")["work"]["reused"] == len(before["train"] + before["val"])


def test_litdatas_traps_change_nothing(either, monkeypatch, tmp_path):
    bench, name = either
    expected = built(bench, name)
    bench.settings["store"] = "runs {%Y}"
    with monkeypatch.context() as patch:
        for variable, value in {"WORLD_SIZE": "2", "RANK": "1", "GLOBAL_RANK": "1", "NNODES": "2"}.items():
            patch.setenv(variable, value)
        bench.build(until="datasets")
        assert contents(bench.root / "runs {%Y}/datasets" / name) == expected
    moved = (bench.root / "runs {%Y}").rename(tmp_path / "plain")
    assert stock(moved / "datasets" / name / "train") == Counter(item for _, item in expected["train"])


def test_a_damaged_chunk_is_refused_and_then_rebuilt(text_bench):
    before = built(text_bench)
    (chunk,) = (text_bench.store / "datasets/text/val").glob("*.bin")
    chunk.write_bytes(chunk.read_bytes()[:-4])
    with pytest.raises(StoreError, match=chunk.name):
        open_dataset(text_bench.store / "datasets/text", "val")[0]
    assert built(text_bench) == before
    assert text_bench.manifest("datasets/text")["work"]["computed"] == len(before["val"])


def test_up_to_a_tenth_of_the_files_may_be_bad(either):
    bench, name = either
    for path in raw_files(bench, name)[9:]:
        path.unlink()
    before, suffix = built(bench, name), raw_files(bench, name)[0].suffix
    (bench.root / name / f"bad{suffix}").write_bytes(bytes(range(256)))
    assert built(bench, name) == before
    assert [file["path"] for file in bench.manifest(f"datasets/{name}")["skipped"]] == [f"bad{suffix}"]
    with pytest.raises(DataError, match=rf"(?s)on_bad_file: skip.*bad\{suffix}"):
        built(bench, name, on_bad_file="error")
    (bench.root / name / f"gone{suffix}").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"(?s)2 of 11 files are unreadable.*broken link"):
        built(bench, name, on_bad_file="skip")
    assert contents(bench.store / "datasets" / name) == before


def test_a_file_that_goes_bad_halfway_leaves_nothing_behind(text_bench):
    before = built(text_bench)
    lines = "".join(json.dumps({"text": f"Good so far, {number}."}) + "\n" for number in range(9))
    (text_bench.root / "text/half.jsonl.gz").write_bytes(gzip.compress((lines + "\n" * 200_000).encode())[:-9])
    assert built(text_bench) == before
    assert [file["path"] for file in text_bench.manifest("datasets/text")["skipped"]] == ["half.jsonl.gz"]


def test_only_empty_files_is_an_error(text_bench):
    for path in raw_files(text_bench, "text"):
        path.write_text(" \n")
    with pytest.raises(DataError, match="is empty"):
        built(text_bench)


def test_a_guessed_encoding_is_named_until_one_is_stated(text_bench, tokenizer):
    (text_bench.root / "text/old.txt").write_bytes(b"caf\xe9 noir")
    for encoding, text, warned in [(None, "café noir", 1), ("cp1251", "cafй noir", 0)]:
        found = built(text_bench, encoding=encoding, val_fraction=0)
        assert tokenizer.decode(dict(found["train"])["old.txt"][1:]) == text
        assert (
            sum(
                "old.txt" in each and "read as cp125" in each
                for each in text_bench.manifest("datasets/text")["warnings"]
            )
            == warned
        )


def test_prompts_are_distinct_lines(bench):
    (bench.root / "prompts.txt").write_bytes("a cat\r\n\r\n un café \r\na cat\r\nx".encode("utf-8-sig"))
    bench.settings = {"datasets": {"p": {"kind": "prompts", "path": "prompts.txt", "val_fraction": 0}}}
    assert sorted(built(bench, "p")["train"]) == [("prompts.txt", text) for text in ("a cat", "un café", "x")]


@pytest.mark.slow
def test_books(bench, data_dir):
    from transformers import AutoTokenizer

    bench.settings = {
        "datasets": {"b": {"kind": "text", "path": data_dir / "books", "tokenizer": "openai-community/gpt2"}}
    }
    windows = [pair for split in built(bench, "b").values() for pair in split]
    assert len({path for path, _ in windows}) == 8
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokens = Counter(token for path, window in windows if path == "sherlock-holmes.txt" for token in window[1:])
    assert tokens == Counter(tokenizer((data_dir / "books/sherlock-holmes.txt").read_text("latin-1"))["input_ids"])
    text = tokenizer.decode([token for _, window in windows for token in window[1:]])
    assert not {"\ufeff", "\r", "\ufffd"} & set(text)
    (warning,) = bench.manifest("datasets/b")["warnings"]
    assert warning.startswith("sherlock-holmes.txt")


def test_many_small_segments_are_merged(text_bench):
    text_bench.settings["segment_mb"] = 1e-6
    tiny.write_texts(text_bench.root / "text", range(40), size=200)
    before = built(text_bench)
    assert len(list((text_bench.store / "datasets/text").glob("*/*.bin"))) == 40
    del text_bench.settings["segment_mb"]
    (text_bench.root / "text/empty.txt").touch()
    assert built(text_bench) == before
    assert len(list((text_bench.store / "datasets/text").glob("*/*.bin"))) == 2
    assert text_bench.manifest("datasets/text")["work"]["computed"] == 0


def test_a_file_that_changes_after_it_was_listed_is_not_filed_under_the_old_hash(either):
    bench, name = either
    bench.build(until="files")
    first, second = raw_files(bench, name)[:2]
    shutil.copy(second, first)
    project = bench.write()
    with pytest.raises(DataError, match=f"{first.name} changed after it was listed"):
        materialize(pipeline_of(project), f"datasets/{name}", Runtime())
    assert not (bench.store / "datasets" / name).exists()


def test_a_tokenizer_that_was_saved_with_truncation_and_padding_applies_neither(text_bench):
    before, own = built(text_bench), tiny.save_tokenizer(text_bench.root / "cutting")
    own.backend_tokenizer.enable_truncation(8)
    own.backend_tokenizer.enable_padding(length=9999)
    own.backend_tokenizer.save(str(text_bench.root / "cutting/tokenizer.json"))
    assert built(text_bench, tokenizer="cutting") == before
