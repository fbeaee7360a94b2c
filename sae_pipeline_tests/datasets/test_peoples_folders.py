"""Folders and sheets as people really have them."""

import json
import tarfile

import numpy as np
import pytest
import webdataset

from sae_pipeline import load_sae, open_activations, open_dataset, open_features
from sae_pipeline.datasets.published_splits import PublishedSplits
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline_tests.datasets.contents import built, items, paths
from sae_pipeline_tests.models.zoo import QUICK_SAE
from testbed import tiny

LINES = [tiny.prose(seed, 1).strip() for seed in range(40)]


@pytest.fixture
def read(bench, gpt2):
    """Builds a text dataset of these files, with the default split unless one is given."""

    def build(files, **settings):
        for name, content in files.items():
            (path := bench.root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        bench.settings = {"datasets": {"text": {"kind": "text", "path": "data", "tokenizer": gpt2}}}
        return built(bench, **settings)

    return build


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def texts(gpt2):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    return lambda found: sorted(tokenizer.decode(window[1:]) for split in found.values() for _, window in split)


def test_every_readable_file_is_read_and_the_others_are_named(bench, read):
    files = {"notes.txt": "A note.", "a.csv": "text\n" + LINES[0], "b.json": json.dumps([{"text": LINES[1]}])}
    files |= {f"notice_{at:02}.txt": LINES[2 + at] for at in range(12)}
    unread = {"README.md": "A card.", "LICENSE-APACHE-2.0.txt": "Terms.", "dataset_info.json": "{}", "plot.svg": ""}
    assert paths(read(files | unread)) == set(files)
    cards, others = bench.manifest("files/text")["warnings"]
    assert "LICENSE-APACHE-2.0.txt, README.md, dataset_info.json." in cards
    assert "1 .svg" in others
    assert bench.checks("files/text")["nothing_passed_over"][0]


def test_a_corpus_of_readmes_beside_its_index_is_data(read):
    files = {f"repo{at}/README.md": LINES[at] for at in range(12)} | {"index.csv": "text\nAll of them."}
    assert paths(read(files | {"README.md": "A card."})) == set(files)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "label,review\npos,A fine film\n"),
        ("b.csv", "Reviews of 2024,\n\nlabel,review\npos,A fine film\nneg,text\n"),
        ("b.jsonl", '{"label": "pos", "review": "A fine film"}'),
    ],
)
def test_one_small_file_without_the_text_stops_the_build_and_lists_its_columns(bench, read, name, content):
    files = {f"{at}.txt": tiny.prose(at) for at in range(20)} | {name: content}
    columns = r"set `text_field` to one of its \w+: 'label' \('pos'\), 'review' \('A fine film'\)"
    with pytest.raises(DataError, match=rf'{name}: .*{columns}.*`exclude: \["{name}"\]`'):
        read(files)
    assert len(paths(read({}, exclude=name))) == 20


@pytest.mark.parametrize("title", ["Survey of 2024\n", "Survey of 2024,,\nExported today,,\n,,\n", "Survey, 2024\n\n"])
def test_a_title_above_the_header(read, texts, title):
    sheet = title + "id,Text,label\n" + "".join(f"{at},{line},x\n" for at, line in enumerate(LINES))
    assert texts(read({"a.csv": sheet})) == sorted(LINES)


@pytest.mark.parametrize("title", ["Customer reviews, March", "Exported,2024-03-01", "Text"])
def test_a_title_as_wide_as_the_header_or_of_a_columns_name(read, texts, title):
    sheet = f"{title}\nid,text\n" + "".join(f"{at},{line}\n" for at, line in enumerate(LINES))
    assert texts(read({"a.csv": sheet})) == sorted(LINES)


def test_stray_quotes_around_a_short_row_and_a_doubled_one(read, texts):
    found = read({"a.tsv": 'id\ttext\tnote\n1\t"ka\tx\n2\tlo "" mi\n3\tne 5"\tx\n'})
    assert texts(found) == ['"ka', 'lo "" mi', 'ne 5"']


def test_a_sheet_of_token_ids_and_one_with_a_count_of_tokens(read):
    for name, sheet in (("a.csv", 'input_ids\n"[1, 2, 3]"\n4 5\n'), ("a.txt", "1 2 3")):
        found = read({name: sheet}, tokenizer="61 ids", val_fraction=0, include=name)
        assert min(list(window) for _, window in found["train"]) == [1, 2, 3]
    with pytest.raises(DataError, match="its 'tokens' is '2', which is no list of token ids; set `text_field`"):
        read({"b.csv": "content,tokens\nka lo,2\n"}, include="b.csv")


@pytest.mark.parametrize("row", ["{at}\t{text}", "{text}\t{at}"])
def test_quotes_in_a_tsv_that_never_quotes(read, texts, row):
    lines = [f'"{line}' if at == 3 else f'{line}"' if at == 6 else line for at, line in enumerate(LINES)]
    rows = [row.format(at="id", text="text"), *(row.format(at=at, text=line) for at, line in enumerate(lines))]
    assert texts(read({"a.tsv": "\n".join(rows)})) == sorted(lines)


def test_a_space_after_each_comma(read, texts):
    assert texts(read({"a.csv": 'id, text\n1, "ka, lo"\n2, mi\n'})) == ["ka, lo", "mi"]


def test_a_column_without_any_text(read):
    with pytest.raises(DataError, match=r"none of the 2 records .* has any text"):
        read({"a.csv": "id,text\n1,\n2,\n"})


def test_a_quoted_cell_of_several_lines_in_a_tsv(read, texts):
    assert texts(read({"a.tsv": 'id\ttext\n1\t"ka\nlo"\n2\tmi\n'})) == ["ka\nlo", "mi"]


@pytest.mark.parametrize("end", ["", ","])
def test_a_row_with_too_many_fields_is_counted_and_not_cut(bench, read, texts, end):
    rows = [f"{at},{line},{end}" for at, line in enumerate(LINES)] + [f"99,well, well,{end}"]
    assert texts(read({"a.csv": "\n".join(["id,text,note", *rows])})) == sorted(LINES)
    assert "skipped 1 bad record: line 42 has" in bench.manifest("datasets/text")["warnings"][0]


def test_null_texts_are_counted(bench, read):
    read({"a.jsonl": records([*LINES[:3], *[None] * 996, " "])}, val_fraction=0)
    assert bench.manifest("datasets/text")["warnings"] == ["a.jsonl: 997 of its 1,000 records have no text"]
    assert not bench.checks("datasets/text")["all_files_read"][0]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["train/a.txt", "extra/b.txt"], ["test/a.txt", "val/b.txt"]),
        (["train.jsonl", "notes.txt"], ["test.jsonl", "dev.csv"]),
        (["data/train-00000-of-00002.parquet"], ["data/validation-00000-of-00001.parquet"]),
        (["en/c4-train.00000-of-01024.json.gz"], ["en/c4-validation.00000-of-00008.json.gz"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["train/00.jsonl.zst"], ["val.jsonl.zst"]),
        (["00.jsonl"], ["test.jsonl"]),
        (["de/Train/a.txt", "a.txt", "b.txt", "c.txt"], ["de/Test/a.txt"]),
        (["train2017/a.jpg", "train2017/test/b.jpg"], ["val2017/a.jpg", "val2017/train/b.jpg"]),
        (["train_station.txt", "blood_test.txt", "a.txt", "b.txt", "c.txt"], []),
        (["train/a.jpg", "car/a.jpg", "contest/a.jpg"], []),
        (["dev/a.txt", "cooking/a.txt"], []),
        (["test.jsonl", "validation.jsonl"], []),
        (["train_test_split/a.jsonl", "latest.jsonl", "blood_test.csv"], []),
        (["training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["pre-training/shard0.jsonl"], ["pre-training/validation.jsonl"]),
        (["train.txt", "unlabeled.txt", "web/a.txt"], ["test.txt", "test/a.txt"]),
        (["train_images/a.jpg", "unlabeled/a.jpg"], ["test_images/a.jpg"]),
        (["corpus.txt"], ["valid.txt"]),
        (["train.jsonl"], ["test_matched.jsonl"]),
        (["imdb_train_v2.csv"], ["imdb_test.csv"]),
        (["news.jsonl", "dev_to_articles.jsonl", "dev-ops.jsonl", "testing.jsonl"], []),
        (["diet.csv", "weight_training.csv", "blood_test.csv"], []),
        (["Night Train.txt", "Test Pilot.txt", "a.jsonl"], []),
        (["test.txt", "a.txt", "b.txt", "c.txt", "d.txt"], []),
        (["train/a.jpg", "test tube/a.jpg", "test.png"], []),
    ],
)
def test_which_names_are_published_splits(training, held_out):
    assert PublishedSplits(training + held_out).held_out == set(held_out)


@pytest.mark.parametrize("path", ["{}ing_set/cat/a.jpg", "seg_{}/cat/a.jpg", "pets/{}/cat/a.jpg", "cat/{}/a.jpg"])
def test_a_class_is_never_named_for_its_split(path):
    both = [path.format("train"), path.format("test")]
    assert [PublishedSplits(both).label_of(each) for each in both] == ["cat", "cat"]


def test_a_doubtful_name_and_a_huge_holdout_are_pointed_out(bench, read):
    read({"a.jsonl": records(LINES[:5]), "my_eval.jsonl": records(LINES[5:10]), "dev.jsonl": records(LINES[10:])})
    doubtful, huge = bench.manifest("datasets/text")["warnings"]
    assert doubtful.startswith("my_eval.jsonl is trained on")
    assert huge.startswith("Most of the data is held out, as dev.jsonl")
    advised = read({}, val_path="data/my_eval.jsonl")
    assert len(advised["val"]) == 5
    assert "my_eval.jsonl" not in {path for path, _ in advised["train"]}


@pytest.mark.parametrize("cap", [None, 10**6])
def test_published_text_is_held_out_and_keeps_its_classes(bench, read, cap):
    files = {f"{split}/{label}/{at}.txt": LINES[at] for at, (split, label) in enumerate(FOLDERS)}
    found = read(files, max_tokens=cap)
    assert {path for path, _ in found["val"]} == {path for path in files if path.startswith("test/")}
    assert open_dataset(bench.store / "datasets/text").labels == ["neg", "pos"]
    pooled = read({}, val_fraction=0)
    assert paths(pooled) == set(files)
    assert "test may be a published holdout" in bench.manifest("datasets/text")["warnings"][0]


FOLDERS = [(split, label) for split in ("train", "test", "extra") for label in ("pos", "neg")]


def test_published_pictures_are_held_out_beside_a_third_folder(bench):
    for at, split in enumerate(("train", "test", "extra")):
        tiny.write_images(bench.root / "images" / split, range(4 * at, 4 * at + 4))
    bench.settings = {"datasets": {"images": {"kind": "images", "path": "images", "resolutions": 8}}}
    found = built(bench, "images")
    assert [{path.split("/")[0] for path, _ in found[split]} for split in found] == [{"train", "extra"}, {"test"}]
    assert open_dataset(bench.store / "datasets/images").labels == ["blue", "red"]
    with tarfile.open(bench.root / "all.tar", "w") as tar:
        tar.add(bench.root / "images", "images")
    with pytest.raises(DataError, match=r"all\.tar holds both training and held-out pictures.*Unpack it"):
        built(bench, "images", path="all.tar")


def test_published_tars_of_rows_are_held_out(bench):
    rows = tiny.planted_rows(400)[0]
    for split, own in (("train", rows[:300]), ("val", rows[300:])):
        with (bench.root / f"{split}-000.tar").open("wb") as file, webdataset.TarWriter(file) as tar:
            for number, part in enumerate(np.split(own, 20)):
                tar.write({"__key__": str(number), "npy": part})
    bench.settings = {"activations": {"t": {"shards": ["train-000.tar", "val-000.tar"], "sites": {"x": {}}}}}
    bench.build("memmaps")
    held_out = open_activations(bench.store / "memmaps/t/x", "val")
    assert (len(held_out), held_out.origin(0).path) == (100, "val-000.tar")


@pytest.mark.parametrize("cap", [None, 10**6])
def test_a_copy_of_a_held_out_text_in_other_whitespace_is_not_trained_on(bench, read, texts, cap):
    (bench.root / "held.jsonl").write_text(records(f"{line}\n" for line in LINES[:10]))
    found = read({"a.jsonl": records(LINES)}, val_path="held.jsonl", max_tokens=cap)
    assert texts({"train": found["train"]}) == sorted(LINES[10:])


@pytest.mark.parametrize("order", ["again", "shuffled"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_an_array_that_holds_its_rows_twice(bench, order, dtype):
    rows = tiny.planted_rows(3001)[0]
    twice = np.concatenate([rows, rows if order == "again" else np.random.default_rng(0).permutation(rows)])
    twice[::20] = 0  # padding belongs on both sides
    np.save(bench.root / "rows.npy", twice.astype(dtype))
    bench.settings = {"activations": {"a": {"arrays": {"x": "rows.npy"}, "val_fraction": 0.2}}}
    bench.build("memmaps")
    train, val, whole = (open_activations(bench.store / "memmaps/a/x", each)[:] for each in ("train", "val", "all"))
    assert {tuple(row) for row in train.tolist()} & {tuple(row) for row in val.tolist()} == {(0.0,) * 32}
    assert np.array_equal(whole, twice)
    assert len(val) / len(twice) == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("model", ["pretrained", "own"])
def test_token_ids_of_a_model_with_no_tokenizer(bench, model):
    from transformers import GPT2Config, GPT2LMHeadModel

    games = np.random.default_rng(0).integers(0, 61, (40, 20)).tolist()
    (bench.root / "games.jsonl").write_text("".join(json.dumps({"input_ids": game}) + "\n" for game in games))
    GPT2LMHeadModel(GPT2Config(vocab_size=61, n_embd=8, n_layer=1, n_head=2)).save_pretrained(bench.root / "gpt")
    (bench.root / "own.py").write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Embedding(61, 8))")
    rows = (
        {"model": "gpt", "sites": {"x": "h.0"}} if model == "pretrained" else {"model": "own:build", "sites": {"x": 0}}
    )
    bench.settings = {
        "datasets": {"games": {"kind": "text", "path": "games.jsonl", "context": 20}},
        "activations": {"lm": {"dataset": "games", **rows}},
        "saes": {"s": {"data": "lm/x", **QUICK_SAE}},
    }
    if model == "own":
        with pytest.raises(ConfigError, match="as in `tokenizer: 61 ids`"):
            bench.build()
        bench.settings["datasets"]["games"]["tokenizer"] = "61 ids"
    bench.build()
    found = items(built(bench, "games"))
    assert sorted(found["train"] + found["val"]) == sorted(map(tuple, games))
    example = next(each for each in open_features(bench.store / "features/s") if each.density).examples[0]
    assert any(example.text.strip() in " ".join(map(str, game)) for game in games)
    with load_sae(bench.store / "saes/s").attach() as probe:
        assert probe.codes("19 26 3").equal(probe.codes([19, 26, 3]))
    (bench.root / "games.jsonl").write_text(records(LINES))
    with pytest.raises(ConfigError, match="takes only token ids below 61, and the data has text"):
        bench.build()


def test_audio_is_named_as_unsupported(bench, read):
    with pytest.raises(DataError, match="Audio is not supported"):
        read({"a.wav": "RIFF"})
    with pytest.raises(DataError, match="it is audio, which is not supported"):
        read({}, path="data/a.wav")
    with pytest.raises(DataError, match="holds audio, which is not supported"):
        read({"a.jsonl": '{"audio": {"path": "a.wav"}, "sentence": "Hi"}'}, path="data/a.jsonl")
