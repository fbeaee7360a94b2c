"""Search by meaning."""

import shutil

import pytest

from sae_pipeline import open_features

NAMES = {3: "grief", 5: "danger", 8: "rage", 13: "whale"}


def named(bench):
    bench.build("labels")
    (bench.root / "s.labels.yaml").write_text("".join(f"{number}: {name}\n" for number, name in NAMES.items()))
    bench.build("labels")
    return open_features(bench.store / "features/s")


def test_a_synonym_is_found_before_a_word_that_merely_contains_the_query(text_bench):
    features = named(text_bench)

    def found(query):
        return [each.number for each in features.search(query)]

    assert found("sadness") == found("Sadness") == [3]
    assert found("anger") == [8, 5]
    assert set(found("The leviathan turned on them in a fury.")) == {8, 13}
    assert found("zzzz") == found("ЖЖЖЖ") == []


def test_a_projects_own_embedder_moves_with_it_and_is_missed_aloud(text_bench, embedder, tmp_path):
    shutil.copytree(embedder, text_bench.root / "embedder")
    text_bench.settings["saes"]["s"]["labels"] = {"embedder": "embedder"}
    named(text_bench)
    moved = text_bench.root.rename(tmp_path / "moved")
    assert open_features(moved / "artifacts/features/s").search("sorrow")[0].number == 3
    shutil.rmtree(moved / "embedder")
    with pytest.warns(UserWarning, match="by words alone"):
        assert open_features(moved / "artifacts/features/s").search("grief")[0].number == 3
