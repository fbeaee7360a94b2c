import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zipfile

import pyarrow
import pytest
from pyarrow import ipc, parquet

from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.text.documents import documents
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.listing import ListedFile

FRENCH = "Où est passé l'été ? Le garçon a mangé une crème brûlée à Noël.\nDéjà fini.\n"
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 4
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 4


class InMemory(RawFile):
    def __init__(self, name, data):
        super().__init__(ListedFile("path", name, len(data), ""))
        self.open = lambda: io.BufferedReader(io.BytesIO(data))


def read(data, name="a.txt", encoding=None, field="text"):
    """The documents, and the warning and the first bad record if there are any."""
    notes = Notes()
    found = documents(InMemory(name, data), encoding, field, notes, lambda: 100)
    texts = [each.tolist() if hasattr(each, "tolist") else "".join(each) for each, *_ in found]
    return texts, list(filter(None, [notes.warning, notes.reason]))


def as_arrow(columns, open_writer):
    sink, table = pyarrow.BufferOutputStream(), pyarrow.table(columns)
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table, 2)
    return sink.getvalue().to_pybytes()


def as_sheet(rows, **dialect):
    csv.writer(sheet := io.StringIO(), **dialect).writerows(rows)
    return sheet.getvalue()


def zipped(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return stream.getvalue()


def as_parquet(columns):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_guess(encoding, line_end):
    assert read(FRENCH.replace("\n", line_end).encode(encoding)) == ([FRENCH], [])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FRENCH, "cp1252"),
        (FRENCH, "mac-roman"),
        (FRENCH, "utf-16-le"),
        (FRENCH, "utf-16-be"),
        ("Uma boa ação por dia.\n", "cp1252"),
        ("He said “no” – it’s 5 €.\n", "cp1252"),
        ("plain\n" * 100_000 + FRENCH, "cp1252"),
        ("Była sobie mała żółta łódka, płynęła daleko.\n", "cp1250"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "cp932"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_guess_is_right_and_named(text, encoding):
    texts, (warning,) = read(text.encode(encoding))
    assert texts == [text]
    assert text.encode(encoding).decode(re.search(r"read as (\S+);", warning)[1]) == text


@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m\n" * 9, "~{<:Ky2;S{#,~}", "page\x0c" * 30, "é", "plain\n" * 99_999 + "é"], ids=len
)
def test_valid_utf8_is_never_taken_for_anything_else(text):
    assert read(text.encode()) == ([text], [])


def test_a_stated_encoding_overrides_a_guess_but_not_a_mark():
    assert read("Işık".encode("cp1254"), encoding="cp1254") == (["Işık"], [])
    assert read(codecs.BOM_UTF8 + "Işık".encode(), encoding="cp1254") == (["Işık"], [])


def test_characters_and_line_ends_survive_block_boundaries():
    assert read("日\r\n".encode() * 200_000) == (["日\n" * 200_000], [])


def test_records_are_documents():
    values = ["one\r\ntwo\0", None, "é\u2028"]
    lines = "\r\n\r\n".join(json.dumps({"id": 1, "body": value}, ensure_ascii=False) for value in values).encode()
    files = {"a.jsonl": codecs.BOM_UTF8 + lines, "a.JSONL.gz": gzip.compress(lines)}
    for name, data in (files | {"a.parquet": as_parquet({"body": values})}).items():
        assert read(data, name, field="body") == (["one\ntwo", "é\u2028"], [])


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.txt", bytes(range(256)) * 4, "binary data"),
        ("a.txt", FRENCH.encode() + b"\xff", "broken bytes"),
        ("a.txt", FRENCH.encode("utf-16")[:-1], "not valid utf-16"),
        ("a.json", b'[{"text": "a"}, {"text": ', "not valid JSON after record 1"),
        ("a.jsonl", b'{"Text": "a"}\n' * 1000, r"no field 'text'; set `text_field` to .*: 'Text' \('a'\)"),
        ("a.csv", b"id;texts\n1;a", r"no column 'text'.*: 'id' \('1'\), 'texts' \('a'\)"),
        ("a.jsonl.zst", pyarrow.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-4], "Truncated"),
        ("a.txt.xz", lzma.compress(b"a" * 99)[:-12], "ended before"),
        ("a.csv.zip", zipped(a_csv="text", b_csv="text"), "holds a.csv, b.csv, not one file"),
        ("a.zip", zipped(a_csv="text"), "unpack it"),
        ("a.tar.gz", gzip.compress(b""), "unpack or rename it"),
        ("a.arrow", as_arrow({"text": ["a"] * 9}, ipc.new_stream)[:-12], "not valid Arrow"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "ended before"),
        ("a.jsonl.gz", b'{"text": "a"}', "Not a gzipped file"),
        ("a.parquet", b"PAR1", "not valid Parquet"),
        ("a.parquet", as_parquet({"texts": ["a"]}), r"no column 'text'.*: 'texts' \('a'\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gives_its_reason(name, data, reason):
    with pytest.raises(BadFileError, match=reason):
        read(data, name)


TEXTS = ['He said, "no";\nthen\tleft.', "é" * 200_000, '"Quoted" at the start', "last"]
RECORDS = [{"id": 2**70, "text": text} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
ROWS = [("id", "text"), *enumerate(TEXTS)]
FORMS = {
    "lines.json": LINES,
    "lines.ndjson.bz2": bz2.compress(LINES),
    "lines.jsonl.xz": lzma.compress(LINES),
    "two members.json.gz": gzip.compress(LINES[:99]) + gzip.compress(LINES[99:]),
    "two frames.jsonl.zst": b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (LINES[:99], LINES[99:])),
    "lines.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "lines.jsonl.br": pyarrow.compress(LINES, "brotli", asbytes=True),
    "lines.jsonl.zip": zipped(lines_jsonl=LINES),
    "array.json": json.dumps(RECORDS).encode(),
    "printed array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "printed objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "excel.csv": as_sheet(ROWS).encode("utf-8-sig"),
    "german.csv": as_sheet([*ROWS, ("", "")], delimiter=";").encode(),
    "capitals.csv": (as_sheet([("ID", "Text"), *ROWS[1:]]) + "  \r\n").encode(),
    "stated.csv": ("sep=|\r\n" + as_sheet(ROWS, delimiter="|")).encode(),
    "one column.csv.gz": gzip.compress(as_sheet([row[1:] for row in ROWS]).encode()),
    "unicode text.tsv": as_sheet(ROWS, delimiter="\t").encode("utf-16"),
    "saved to disk.arrow": as_arrow({"text": TEXTS}, ipc.new_stream),
    "a.feather": as_arrow({"text": TEXTS}, ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name):
    assert read(FORMS[name], name) == (TEXTS, [])


def test_sheets_that_never_quote():
    texts = ['"Hello," she said.', '"An open quote', "a, b", '5" disk']
    assert read("".join(f"{text}\t1\n" for text in ["text", *texts]).encode(), "a.tsv") == (texts, [])
    assert read("\n".join(["text", *texts]).encode(), "a.csv") == (texts, [])


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("a.jsonl", b'{"text": "cut', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"Text": "b"}', r"line 2 has no field 'text'.*: 'Text' \('b'\)"),
        ("a.jsonl", b'{"text": 3}', "in line 2, 'text' is int, not text"),
        ("a.jsonl", b"null", "line 2 is not an object"),
        ("a.jsonl", '{"text": "ééé'.encode() + b'\xff"}', "line 2 has broken bytes"),
        ("a.jsonl", b'{"input_ids": [1, 100]}', "the id 100, outside the vocabulary of 100"),
        ("a.jsonl", b'{"input_ids": [-100, 1]}', "the id -100"),
        ("a.csv", b'2,"never closed', "line 3 has a stray quote"),
        ("a.csv", b"2,too,many", "line 3 has 3 columns, and the header 2"),
        ("a.parquet", b"\xff", "row 2 has broken bytes"),
    ],
)
def test_a_bad_record_costs_only_itself(name, bad, reason):
    data = {
        "a.jsonl": b'{"text": "a"}\n%s\n{"text": "c"}' % bad,
        "a.csv": b"id,text\n1,a\n%s\n3,c" % bad,
        "a.parquet": as_parquet({"text": pyarrow.array([b"a", bad, b"c"]).view("string")}),
    }
    texts, (said,) = read(data[name], name)
    assert texts == ["a", "c"]
    assert re.search(reason, said)


def test_token_ids_lose_their_padding_and_text_is_preferred():
    padded = {"input_ids": [[5, 6, 0], [0, 7, 8]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
    assert read(as_parquet(padded), "a.parquet") == ([[5, 6], [7, 8]], [])
    assert read(as_parquet(padded | {"text": ["a", "b"]}), "a.parquet") == (["a", "b"], [])


def test_a_record_or_an_expansion_past_the_limit_is_named():
    huge = b'{"text": "%s"}' % (b"a" * (65 << 20))
    assert read(huge + b'\n{"text": "b"}', "a.jsonl") == (["b"], ["line 1 is over the limit of 64 MiB for one record"])
    with pytest.raises(BadFileError, match="record 1 is over the limit"):
        read(b"[%s]" % huge, "a.json")
    with pytest.raises(BadFileError, match="expands to over 500 times"):
        read(pyarrow.compress(b"a" * (10 << 20), "zstd", asbytes=True) * 10_000, "a.jsonl.zst")


def test_a_first_line_that_is_a_list_is_a_bad_record_and_no_array():
    assert read(b'[]\n{"text": "a"}', "a.jsonl") == (["a"], ["line 1 is not an object with the field 'text'"])
    assert read(b"[ ]\n", "a.json") == ([], [])
