"""People's own labels."""

import json

import numpy as np
import pytest
import torch

from sae_pipeline import load_sae, open_features
from sae_pipeline.analysis.labels.people import Entry
from sae_pipeline.analysis.labels.placing import place
from sae_pipeline.engine.pipeline.plan import make_plan
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError
from testbed import tiny

ROWS, DIRECTIONS = tiny.planted_rows(8192, features=40)


@pytest.fixture
def named(array_bench):
    np.save(array_bench.root / "rows.npy", ROWS)
    array_bench.settings["saes"]["s"] |= {"rows": 128 * 600, "latents": 64}
    array_bench.labels = array_bench.root / "s.labels.yaml"
    array_bench.build("labels")
    return array_bench


def number_of(bench, planted):
    return int((load_sae(bench.store / "saes/s").W_dec @ torch.from_numpy(DIRECTIONS[planted])).argmax())


def by_people(bench):
    return {each.label: each.number for each in open_features(bench.store / "features/s") if each.by == "person"}


def unplaced(bench):
    entries = json.loads((bench.store / "labels/s/people.json").read_text())["entries"]
    return {entry["label"]: entry["reason"] for entry in entries if entry["feature"] is None}


def test_they_win_over_generated_ones(text_bench):
    text_bench.build()
    before = open_features(text_bench.store / "features/s")
    file = text_bench.root / "s.labels.yaml"
    file.write_bytes('# mine\r\n3: café  # sure\r\n"#4": {note: odd}\r\n#5: hidden\r\n6: 1984\r\n'.encode("utf-16"))
    assert list(make_plan(text_bench.pipeline()).reasons) == ["labels/s", "reports/s"]
    assert text_bench.build() == ["labels/s", "reports/s"]
    after, manifest = open_features(text_bench.store / "features/s"), text_bench.manifest("labels/s")
    assert [(each.label, each.by, each.note) for each in (after[3], after[4], after[6])] == [
        ("café", "person", None),
        (before[4].label, "embedded", "odd"),
        ("1984", "person", None),
    ]
    assert after.search("café")[0].number == 3
    assert manifest["work"]["computed"] == 0
    assert "the line of #5 is a comment" in manifest["warnings"][0]
    ids = [before[number].id for number in (3, 4, 6)]
    assert file.read_text(
        "utf-16"
    ) == "# mine\n3@{}: café  # sure\n4@{}: {{note: odd}}\n#5: hidden\n6@{}: 1984\n".format(*ids)
    assert not make_plan(text_bench.pipeline()).reasons


@pytest.mark.parametrize("on_new_data", ["retrain", "continue"])
def test_they_follow_their_features_even_if_no_build_saw_them_first(named, on_new_data):
    named.settings["saes"]["s"] |= {"on_new_data": on_new_data, "keep_checkpoints": 0}
    old = {f"planted {each}": number_of(named, each) for each in range(8)}
    named.labels.write_text("".join(f"{number}: {label}\n" for label, number in old.items()))
    for rows in (8000, 7800):
        np.save(named.root / "rows.npy", ROWS[:rows])
        named.build("saes")
    named.build("labels")
    assert by_people(named) == {f"planted {each}": number_of(named, each) for each in range(8)}
    assert (by_people(named) == old) == (on_new_data == "continue")
    with named.labels.open("a") as file:
        file.write(f"{number_of(named, 9)}: later\n")
    named.materialize("labels/s", Runtime(force=True))
    assert by_people(named)["later"] == number_of(named, 9)
    assert named.checks("labels/s")["all_placed"][0]


def test_one_whose_feature_is_gone_is_listed(named):
    named.labels.write_text(f"{number_of(named, 0)}: first\n500: too high\n")
    named.build("labels")
    np.save(named.root / "rows.npy", tiny.planted_rows(8192, seed=3)[0])
    named.build("labels")
    assert by_people(named) == {}
    assert unplaced(named)["first"] == "Its feature is gone."
    assert "too high" in unplaced(named)
    assert not named.checks("labels/s")["all_placed"][0]
    assert ": first\n" in named.labels.read_text()


def test_a_number_from_between_two_versions_is_not_guessed_at(named):
    named.settings["saes"]["s"]["seed"] = 1
    named.build("features")
    named.labels.write_text("3: which\n")
    named.build("labels")
    assert "unclear which version" in unplaced(named)["which"]
    named.labels.write_text(named.labels.read_text().replace("@unknown", ""))
    named.build("labels")
    assert by_people(named) == {"which": 3}


def test_small_changes_that_add_up_take_the_label_off():
    entries, anchors, features = [Entry("0@a", 0, "a", "name", None)], {}, []
    for angle in (0, 0.4, 0.7, 1.0):
        placed, anchors = place(entries, ["a"], np.array([[np.cos(angle), np.sin(angle)]]), anchors)
        features.append(placed[0]["feature"])
    assert features == [0, 0, 0, None]
    assert "drifted to a cosine of 0.54" in placed[0]["reason"]


def test_a_feature_that_comes_back_gets_its_label_back():
    entries, axes = [Entry("0@a", 0, "a", "name", None)], np.eye(2)
    placed, anchors = place(entries, ["b"], axes[1:], place(entries, ["a"], axes[:1], {})[1])
    assert placed[0]["feature"] is None
    placed = place([*entries, Entry("0@b", 0, "b", "other", None)], ["b", "c"], axes[::-1], anchors)[0]
    assert [each["feature"] for each in placed] == [1, 0]
    placed = place([*entries, Entry("1@c", 1, "c", "again", None)], ["b", "c"], axes[::-1], anchors)[0]
    assert [each["feature"] for each in placed] == [None, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- sarcasm", "expected a feature's number and its label"),
        ("sarcasm: 3", "'sarcasm' is no feature's number"),
        ("3: {lable: x}", "3.lable: unknown key. Did you mean 'label'"),
        ("3:", "3 has no label"),
        ("3: a\n3: b", "the key 3 is repeated"),
        ("3: a\n'#3': b", "are the same feature"),
    ],
)
def test_a_faulty_file_is_named_and_left_as_it_is(array_bench, text, message):
    array_bench.settings["saes"]["s"]["rows"] = 256
    array_bench.build("features")
    (file := array_bench.root / "s.labels.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"s\.labels\.yaml.*{message}"):
        array_bench.build("labels")
    assert file.read_text() == text


def test_a_file_that_no_sae_reads_is_mentioned(array_bench):
    (array_bench.root / "renamed.labels.yaml").write_text("3: x")
    assert "renamed.labels.yaml is not read" in make_plan(array_bench.pipeline()).notices[0]
