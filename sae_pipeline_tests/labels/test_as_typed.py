"""A person's labels stay as typed."""

import pytest

from sae_pipeline.analysis.labels.people import pin_entries, read_entries
from sae_pipeline.errors import ConfigError

ID = "0123456789ab"


@pytest.mark.parametrize(
    "label",
    [
        "hashtags like #metoo",
        "#metoo and other tags",
        "&c. at the end",
        "*nix commands",
        "!important in CSS",
        "quotes: after a colon",
        "C# code",
        '"the" as a first word',
        "'tis and 'twas",
        "[citation needed]",
        "{braces} in templates",
        "- bullets",
        "> quoted replies",
        "| table rows",
        "@mentions",
        "% signs",
        "`code`",
        "? marks",
        "null",
        "true",
        "~",
        "1e3",
        "a back\\slash",
        "сарказм 🙂",
    ],
)
@pytest.mark.parametrize("form", ["5: {}\n6: next\n", "5:\n  label: {}\n  note: a #note\n6: next"])
def test_words_that_mean_something_to_yaml(tmp_path, label, form):
    (file := tmp_path / "s.labels.yaml").write_text(text := form.format(label))
    pin_entries(file, lambda number, time_ns: ID[:-1] + str(number))
    assert [entry.label for entry in read_entries(file)] == [label, "next"]
    assert file.read_text() == text.replace("5:", f"5@{ID[:-1]}5:").replace("6:", f"6@{ID[:-1]}6:")


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ('5: "a # b" # checked', "a # b"),
        ('5: "yes" #metoo', '"yes" #metoo'),
        ("5:no space", "no space"),
        ("5: 'it''s'", "it's"),
        ("5: sarcasm  # checked", "sarcasm"),
        ("5: # checked\n  label: sarcasm", "sarcasm"),
        ("5: {label: sarcasm, note: mild} # checked", "sarcasm"),
        ("5: over two\n  lines", "over two lines"),
        ("5: >-\n  note: over two\n  #lines", "note: over two #lines"),
        ('{\n  "5": "from a program",\n  "6": "next"\n}', "from a program"),
    ],
)
def test_yaml_keeps_its_meaning_where_that_is_plain(tmp_path, text, label):
    (file := tmp_path / "s.labels.yaml").write_text(text)
    assert read_entries(file)[0].label == label


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"5: the # sign", "unclear whether the # begins a comment"),
        (b"5: #metoo posts\n  and replies", "unclear whether the # begins a comment"),
        (b"5: {label: &c. at the end}", "YAML would drop a word"),
        (b"5: {label: like #metoo}", "not valid YAML"),
        (b"5: hashtags\n  like #metoo", "YAML would drop a word"),
        ("5: сарказм".encode("cp1251"), "not UTF-8.*Save the file as UTF-8"),
        ("5: café".encode("cp1252"), "not UTF-8"),
    ],
)
def test_what_could_be_misread_stops_at_its_line_and_is_not_rewritten(tmp_path, line, message):
    (file := tmp_path / "s.labels.yaml").write_bytes(b"4: fine\n" + line)
    with pytest.raises(ConfigError, match=rf"s\.labels\.yaml, line 2: .*{message}"):
        pin_entries(file, lambda number, time_ns: ID)
    assert file.read_bytes() == b"4: fine\n" + line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_adding_an_id_changes_no_other_byte(tmp_path, encoding, end):
    text = f"# mine{end}{end}5:\tcafé\t{end}"
    (file := tmp_path / "s.labels.yaml").write_bytes(text.encode(encoding))
    pin_entries(file, lambda number, time_ns: ID)
    assert file.read_bytes() == text.replace("5:", f"5@{ID}:").encode(encoding)
    assert read_entries(file)[0].label == "café"


def test_a_label_from_before_the_first_training_or_out_of_range_is_told_so(array_bench):
    array_bench.settings["saes"]["s"]["rows"] = 256
    (file := array_bench.root / "s.labels.yaml").write_text("3: early\n")
    array_bench.build("labels")
    file.write_text(file.read_text() + "64: too high\n")
    array_bench.build("labels")
    early, high = array_bench.manifest("labels/s")["warnings"]
    assert "saved before the SAE was first trained" in early
    assert "There is no feature 64: the SAE has the numbers 0 to 63" in high
    file.write_text("3: early\n")
    array_bench.build("labels")
    assert array_bench.checks("labels/s")["all_placed"] == (True, "All 1 of your labels are on a feature")


def test_a_hashtag_on_a_line_of_its_own_is_not_dropped(tmp_path):
    (file := tmp_path / "s.labels.yaml").write_text("5: hashtags like\n  #metoo\n")
    with pytest.raises(ConfigError, match="line 2: it is unclear whether the # begins a comment"):
        read_entries(file)
