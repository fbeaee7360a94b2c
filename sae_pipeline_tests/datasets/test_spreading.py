"""A cap takes from all over a file, and gets the very units that reading all of it does."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from sae_pipeline.config.datasets import TextDataset
from sae_pipeline.datasets import spreading
from sae_pipeline.datasets.decoder import Notes
from sae_pipeline.datasets.spreading import Spreading
from sae_pipeline.datasets.text.windows import TextDecoder
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline_tests.datasets.contents import built
from testbed import tiny

TEXT = tiny.prose(0, 1_500_000)
RECORDS = [TEXT[at : at + size] for at, size in zip(range(0, 400_000, 500), [500, 90, 3000] * 999, strict=False)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in RECORDS)
FILES = {
    "book.txt": TEXT[:300_000].encode(),
    "large.txt": TEXT.encode(),
    "windows.txt": TEXT.replace("\n", "\r\n").replace("ka", "ké").encode("utf-8-sig"),
    "one line.txt": TEXT.replace("\n", " ").replace("ka", "字").encode(),
    "records.jsonl": LINES.encode(),
    "no last newline.jsonl": LINES.replace("\n", "\r\n").strip().encode(),
    "long records.jsonl": "".join(json.dumps({"text": TEXT[at:][:150_000]}) + "\n" for at in range(8)).encode(),
}
CANNOT_SEEK = {
    "wide.txt": TEXT.encode("utf-16"),
    "array.json": json.dumps([{"text": text} for text in RECORDS], indent=1).encode(),
}


class Stored(RawFile):
    def __init__(self, path):
        super().__init__(ListedFile("path", path.name, path.stat().st_size, ""))
        self.open = lambda: path.open("rb")


def write(path):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": RECORDS}), path, row_group_size=7, compression="none")
    else:
        path.write_bytes((FILES | CANNOT_SEEK)[path.name])
    return Stored(path)


@pytest.mark.parametrize("name", [*FILES, "groups.parquet", *CANNOT_SEEK])
def test_the_spread_pieces_are_the_whole_files_in_the_order_of_their_turns(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spreading, "_MOST_PARTS", 12)
    file, decoder = write(tmp_path / name), TextDecoder(TextDataset(kind="text", path="."), SimpleNamespace(), 1)
    plan, notes = Spreading.of(file), Notes()
    whole, parts = zip(*((piece.unit, plan.part_at(notes)) for piece in decoder.pieces(file, notes)), strict=True)
    order = np.argsort(plan.turns(np.array(parts)))
    places, pieces = zip(*plan.pieces(decoder, Notes()), strict=True)
    assert [piece.unit for piece in pieces] == [whole[at] for at in order]
    assert np.array_equal(sorted(range(len(places)), key=places.__getitem__), np.argsort(order))
    quarters = set((4 * order[:10] // len(whole)).tolist())
    assert quarters == ({0} if name in CANNOT_SEEK else {0, 1, 2, 3})


def test_a_small_cap_passes_over_a_books_table_of_contents(text_bench):
    (text_bench.root / "book.txt").write_text("".join(f"Chapter {at}\n" for at in range(1000)) + TEXT[:400_000])
    found = built(text_bench, path="book.txt", max_tokens=20_000, val_fraction=0)["train"]
    whole = built(text_bench, max_tokens=None)["train"]
    (letter,) = tiny.save_tokenizer(text_bench.root / "tokenizer")("C")["input_ids"]
    assert set(found) < set(whole)
    assert [any(letter in window for _, window in each) for each in (found, whole)] == [False, True]


def test_a_bad_line_is_named_by_where_its_part_starts(text_bench):
    (text_bench.root / "a.jsonl").write_text(LINES + "{broken\n")
    built(text_bench, path="a.jsonl", max_tokens=10**8)
    (warning,) = text_bench.manifest("datasets/text")["warnings"]
    line, start = (int(each.replace(",", "")) for each in warning.split("line ")[1].split()[:4:3])
    assert (LINES + "{broken")[start:].split("\n")[line - 1] == "{broken"
