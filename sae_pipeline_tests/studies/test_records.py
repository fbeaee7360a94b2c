"""Every row and example leads back to its file and record."""

import json

import pandas as pd
import pytest
from transformers import AutoTokenizer

from sae_pipeline import open_activations, open_dataset, open_features
from sae_pipeline.models.tokens import read_as_written
from sae_pipeline_tests.studies.conftest import set_up_sheet
from testbed import tiny


def places(origin):
    return [(origin.path, origin.record), *origin.copies]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "feather"])
def test_records_are_numbered_as_pandas_numbers_them(bench, gpt2, suffix):
    texts = [row["text"] for row in tiny.reviews(60)]
    texts[7] = texts[30] = texts[3]
    texts[10] = None
    texts[11] = 'Two\nlines, and a "quote"'
    frame = pd.DataFrame({"note": [None if text is None else "x" for text in texts], "text": texts})
    path = bench.root / f"a.{suffix}"
    {
        "csv": lambda: path.write_text(frame.to_csv(index=False).replace("!\n", "!\n\n", 3)),
        "tsv": lambda: frame.to_csv(path, sep="\t", index=False),
        "jsonl": lambda: path.write_text(frame.to_json(orient="records", lines=True).replace("}\n", "}\n\n", 3)),
        "json": lambda: frame.to_json(path, orient="records"),
        "parquet": lambda: frame.to_parquet(path, row_group_size=16),
        "feather": lambda: frame.to_feather(path),
    }[suffix]()
    dataset = {"kind": "text", "path": path.name, "tokenizer": gpt2, "context": 64, "val_fraction": 0}
    bench.settings = {"datasets": {"d": dataset}}
    bench.build()
    data, tokenizer = open_dataset(bench.store / "datasets/d"), AutoTokenizer.from_pretrained(gpt2)
    found = {record: tokenizer.decode(data[at][1:]) for at in range(len(data)) for _, record in places(data.origin(at))}
    assert found == {record: text for record, text in enumerate(texts) if text}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_cap_that_reads_from_the_middle_knows_its_records(bench, gpt2, suffix):
    frame = pd.DataFrame(tiny.reviews(4000))
    if suffix == "jsonl":
        lines = frame.to_json(orient="records", lines=True).replace("}\n", "}\n\n", 9).splitlines()
        lines[40] = lines[40][:20]
        (bench.root / "a.jsonl").write_text("\n".join(lines))
    else:
        frame.to_parquet(bench.root / "a.parquet", row_group_size=300, compression=None)
    dataset = {"kind": "text", "path": f"a.{suffix}", "tokenizer": gpt2, "context": 64, "max_tokens": 3000}
    bench.settings = {"datasets": {"d": dataset}}
    bench.build()
    data, tokenizer = open_dataset(bench.store / "datasets/d"), AutoTokenizer.from_pretrained(gpt2)
    records = [data.origin(at).record for at in range(len(data))]
    assert max(records) > 3000
    assert [tokenizer.decode(data[at][1:]) for at in range(len(data))] == frame.text[records].tolist()


def test_a_row_is_a_whole_record_and_its_examples_are_as_written(bench, sentence_model):
    rows = tiny.reviews(200)
    rows[5]["text"] = rows[150]["text"] = rows[2]["text"]
    rows[8]["text"] = rows[9]["text"] = tiny.prose(1, 40_000)
    rows[10]["text"] = tiny.prose(2, 300).upper()
    set_up_sheet(bench, sentence_model, rows)
    bench.settings["activations"]["m"]["keep_shards"] = False
    bench.build("labels")
    stored = open_activations(bench.store / "memmaps/m/pooled", "all")
    groups = sorted([record for _, record in places(stored.origin(at))] for at in range(len(stored)))
    assert groups == sorted([[2, 5, 150], [8, 9], *([at] for at in range(200) if at not in (2, 5, 150, 8, 9))])

    examples = [each for feature in open_features(bench.store / "features/s") for each in feature.examples]
    assert {10} < {each.record for each in examples}
    assert all(each.text == rows[each.record]["text"].strip() for each in examples if each.record != 8)

    pd.DataFrame(rows[::-1]).to_csv(bench.root / "data/a.csv", index=False)
    assert "saes/s" not in bench.build("saes")
    assert bench.manifest("memmaps/m/pooled")["work"]["computed"] == 0
    moved = open_activations(bench.store / "memmaps/m/pooled", "all")
    for at in range(len(moved)):
        assert {199 - each for _, each in places(moved.origin(at))} == {each for _, each in places(stored.origin(at))}


@pytest.mark.parametrize("cap", [None, 1500])
def test_examples_of_tokens_keep_their_spelling(bench, sentence_model, cap):
    rows = [row | {"text": f"{row['text']}  Zoë’s 😀\n{row['text'].upper() * 2}"} for row in tiny.reviews(80)]
    set_up_sheet(bench, sentence_model, rows)
    del bench.settings["activations"]["m"]["positions"]
    bench.settings["datasets"]["data"] |= {"max_tokens": cap, "context": 16}
    bench.build("labels")
    for example in (each for feature in open_features(bench.store / "features/s") for each in feature.examples):
        assert "".join(example.tokens[1:-1]) in rows[example.record]["text"]


def test_tokens_of_one_character_give_it_once(gpt2):
    tokenizer, text = AutoTokenizer.from_pretrained(gpt2), "kalo 東京 é😀 mine"
    ids = tokenizer(text)["input_ids"]
    pieces = read_as_written(tokenizer, ids, text)
    assert (len(pieces), "".join(pieces)) == (len(ids), text)


def test_chats_and_copied_files_have_origins(bench):
    tiny.save_chat_model(bench.root / "lm")
    lines = [json.dumps({"messages": tiny.conversation(seed)}) for seed in (0, 1, 0, 2)]
    (bench.root / "a.jsonl").write_text("\n".join(lines))
    tiny.write_images(bench.root / "images", [0, 1])
    (bench.root / "images/z.png").write_bytes((bench.root / "images/red/image000.png").read_bytes())
    bench.settings["datasets"] = {
        "chats": {"kind": "chat", "path": "a.jsonl", "tokenizer": "lm", "val_fraction": 0},
        "images": {"kind": "images", "path": "images", "resolutions": [8], "val_fraction": 0},
    }
    bench.build()
    chats, images = (open_dataset(bench.store / "datasets" / name) for name in ("chats", "images"))
    assert sorted([record for _, record in places(chats.origin(at))] for at in range(3)) == [[0, 2], [1], [3]]
    assert [("red/image000.png", None), ("z.png", None)] in [places(images.origin(at)) for at in range(2)]
