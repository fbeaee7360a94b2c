import codecs
import gzip
import json
import re

import pyarrow
import pytest
from pyarrow import parquet

from sae_pipeline.datasets.decoder import BadFileError
from sae_pipeline.datasets.text.documents import documents

FRENCH = "Où est passé l'été ? Le garçon a mangé une crème brûlée à Noël.\nDéjà fini.\n"
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 4
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 4


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.txt", encoding=None, field="text"):
        (tmp_path / name).write_bytes(data)
        warnings = []
        return ["".join(blocks) for blocks in documents(tmp_path / name, encoding, field, warnings)], warnings

    return read


def as_parquet(columns):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_needs_no_guess(read, encoding, line_end):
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
def test_a_guess_is_right_and_named(read, text, encoding):
    texts, (warning,) = read(text.encode(encoding))
    assert texts == [text]
    assert text.encode(encoding).decode(re.search(r"read as (\S+);", warning)[1]) == text


@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m\n" * 9, "~{<:Ky2;S{#,~}", "page\x0c" * 30, "é", "plain\n" * 99_999 + "é"], ids=len
)
def test_valid_utf8_is_never_taken_for_anything_else(read, text):
    assert read(text.encode()) == ([text], [])


def test_a_stated_encoding_overrides_a_guess_but_not_a_mark(read):
    assert read("Işık".encode("cp1254"), encoding="cp1254") == (["Işık"], [])
    assert read(codecs.BOM_UTF8 + "Işık".encode(), encoding="cp1254") == (["Işık"], [])


def test_characters_and_line_ends_survive_block_boundaries(read):
    assert read("日\r\n".encode() * 200_000) == (["日\n" * 200_000], [])


def test_records_are_documents(read):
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
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"Text": "a"}', "no field 'text'.*Did you mean 'Text'"),
        ("a.jsonl", b'{"text": 3}', "is int, not text"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "ended before"),
        ("a.jsonl.gz", b'{"text": "a"}', "Not a gzipped file"),
        ("a.parquet", b"PAR1", "not valid Parquet"),
        ("a.parquet", as_parquet({"text": pyarrow.array([b"\xff"]).view("string")}), "not valid Parquet"),
        ("a.parquet", as_parquet({"texts": ["a"]}), "no column 'text'.*Did you mean 'texts'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gives_its_reason(read, name, data, reason):
    with pytest.raises(BadFileError, match=reason):
        read(data, name)
