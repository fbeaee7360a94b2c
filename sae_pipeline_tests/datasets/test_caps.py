import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sae_pipeline import TextLoader, open_activations
from sae_pipeline.datasets import rounds
from sae_pipeline.datasets.text.windows import TextDecoder
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import listing
from sae_pipeline_tests.datasets.contents import built, contents, items, paths
from testbed import tiny


@pytest.fixture
def corpus(text_bench):
    """About 400,000 tokens, in 20 files of 100 records."""
    shutil.rmtree(folder := text_bench.root / "text")
    folder.mkdir()
    text = tiny.prose(0, 1_000_000)
    for file in range(20):
        records = (json.dumps({"text": text[at : at + 500]}) for at in range(50_000 * file, 50_000 * (file + 1), 500))
        (folder / f"{file}.jsonl").write_text("\n".join(records))
    text_bench.settings["datasets"]["text"]["val_fraction"] = 0.05
    return text_bench


def tokens(pairs):
    return sum(len(window) for _, window in pairs)


def test_a_cap_is_met_from_across_the_files_by_tokenizing_little_more(corpus, monkeypatch):
    made, make = [], TextDecoder.make
    monkeypatch.setattr(TextDecoder, "make", lambda self, texts: made.extend(texts) or make(self, texts))
    found = built(corpus, max_tokens=30_000)
    assert 30_000 - 96 < tokens(found["train"] + found["val"]) <= 30_000
    assert tokens(found["val"]) == pytest.approx(1500, abs=64)
    assert (len(paths(found)), len({path for path, _ in found["val"]}) > 8) == (20, True)
    assert len(made) < 1.5 * corpus.manifest("datasets/text")["details"]["units"]
    assert len(TextLoader(corpus.store / "datasets/text", batch_size=1)) > 750
    whole = built(corpus, max_tokens=None)
    assert all(set(found[split]) < set(whole[split]) for split in found)
    assert built(corpus, max_tokens=10**9) == whole


def test_raising_a_cap_reuses_what_was_done_and_gives_what_a_clean_build_does(corpus, monkeypatch):
    small = built(corpus, max_tokens=20_000)
    large = built(corpus, max_tokens=40_000)
    assert set(small["train"]) < set(large["train"])
    assert corpus.manifest("datasets/text")["work"]["reused"] > 0.97 * len(small["train"])
    for path in (corpus.root / "text").iterdir():
        path.rename(path.with_stem(f"moved {path.stem[::-1]}"))
    monkeypatch.setattr(rounds, "_OPEN_FILES", 1)
    monkeypatch.setattr(rounds, "_BATCH", 7)
    corpus.build("datasets", Runtime(force=True, workers=1))
    assert items(contents(corpus.store / "datasets/text")) == items(large)


def test_a_holdout_spans_many_passages_of_one_large_file(text_bench, monkeypatch):
    (text_bench.root / "big.txt").write_text(tiny.prose(0, 3_000_000))
    text_bench.settings["datasets"]["text"] |= {"path": "big.txt", "max_tokens": 8192}
    text_bench.build("files")
    monkeypatch.setattr(listing, "digest_file", None)  # it was hashed once
    built(text_bench)
    assert np.load(text_bench.store / "datasets/text/units.npy")["split"].sum() >= 16


def test_a_cap_with_val_path(corpus):
    (corpus.root / "held").mkdir()
    shutil.copy(corpus.root / "text/3.jsonl", corpus.root / "held/copy.jsonl")
    found = built(corpus, max_tokens=30_000, val_path="held")
    assert {path for path, _ in found["val"]} == {"copy.jsonl"}
    assert set(items(found)["val"]).isdisjoint(each for each in items(found)["train"] if len(each) > 8)
    assert tokens(found["train"]) == pytest.approx(28_500, abs=96)
    assert built(corpus, max_tokens=10**9) == built(corpus, max_tokens=None)


def test_max_items(image_bench):
    few, more = (built(image_bench, "images", max_items=count, val_fraction=0.5) for count in (8, 12))
    assert [len(split) for found in (few, more) for split in found.values()] == [4, 4, 6, 6]
    assert image_bench.manifest("datasets/images")["work"] == {"computed": 4, "reused": 8}


def test_max_rows_reads_part_of_a_corpus_and_other_sets_do_not_change_its_rows(corpus):
    sets = corpus.settings["activations"]
    sets["lm"]["max_rows"] = 10_000
    corpus.build("saes")
    assert corpus.manifest("datasets/text")["details"]["tokens"] < 80_000
    assert corpus.manifest("memmaps/lm/resid")["counts"] == {"train": 9500, "val": 500}
    assert len(open_activations(corpus.store / "memmaps/lm/resid", "val").unit_starts) > 16
    for most in (70_000, None):
        sets["other"] = sets["lm"] | {"max_rows": most}
        corpus.build("datasets")
        assert corpus.materialize("shards/lm").artifact.manifest.work["computed"] == 0
        corpus.materialize("memmaps/lm/resid")
        assert corpus.materialize("saes/s").reason is None
    assert corpus.manifest("datasets/text")["details"]["tokens"] > 200_000


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 30 << 20)), min_size=1, max_size=6))
def test_ranks_follow_the_rounds(files):
    listed = [listing.ListedFile("", "", size, str(at * 5 % 7)) for at, (_, size) in enumerate(files)]
    left, order = [list(range(count)) for count, _ in files], []
    for doubling in range(7):
        for at in sorted(range(len(files)), key=lambda at: listed[at].digest):
            turn = max(int((files[at][1] >> 20) ** 0.5), 1) << doubling
            order += [(at, index) for index in left[at][:turn]]
            del left[at][:turn]
    numbers, turns = np.array(sorted(order), np.int64).reshape(-1, 2).T
    assert rounds.ranks(listed, numbers, turns).tolist() == [order.index(each) for each in sorted(order)]


def test_a_harvest_that_gets_fewer_rows_than_the_corpus_could_give_says_so(corpus):
    corpus.settings["activations"]["lm"]["max_rows"] = 1000
    corpus.build("datasets")
    corpus.settings["activations"]["lm"]["max_rows"] = 90_000
    (warning,) = corpus.materialize("shards/lm").artifact.manifest.warnings
    assert "fewer than `max_rows`: the dataset was read for a lower cap" in warning
