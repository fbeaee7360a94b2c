"""Saving one label into a file that a person also edits."""

import pytest

from sae_pipeline.analysis.labels.people import read_entries, set_label
from sae_pipeline.errors import ConfigError

KEY = "7@0123456789ab"
LABEL = 'new: "é" #1'
QUOTED = '"new: \\"é\\" #1"'
NEW = f"{KEY}: {QUOTED}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", f"{NEW}\n"),
        ("# mine\n3: a #tag", f"# mine\n3: a #tag\n{NEW}\n"),
        ("3: a\r\n", f"3: a\r\n{NEW}\r\n"),
        ("---\n  3: a\n", f"---\n  3: a\n  {NEW}\n"),
        (f"{KEY}: old  # why\n\n# next\n3: a\n", f"{NEW}  # why\n\n# next\n3: a\n"),
        (f"{KEY}: 'old  # not why'\n", f"{NEW}\n"),
        (f'{KEY}: "old" # why\n', f"{NEW} # why\n"),
        (f"{KEY}:\n  label: old  # Anna's\n  note: a  # b\n", f"{KEY}:\n  label: {QUOTED}  # Anna's\n  note: a  # b\n"),
        (f"{KEY}:\n  #todo\n  note: sure\n", f"{KEY}:\n  #todo\n  label: {QUOTED}\n  note: sure\n"),
        (f"{KEY}: {{note: sure}}\n", f'{KEY}: {{"label": {QUOTED}, note: sure}}\n'),
        (f"{KEY}: {{label: old, note: sure}}\n", f"{KEY}: {{label: {QUOTED}, note: sure}}\n"),
        (f"{KEY}: >-\n  old\n  words\n3: a\n", f"{NEW}\n3: a\n"),
        ('{"3": "a"}', f'{{"{KEY}": "new: \\"é\\" #1", "3": "a"}}'),
        (f'{{\n "{KEY}": "old"\n}}', f'{{\n "{KEY}": "new: \\"é\\" #1"\n}}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_that_entry_changes(tmp_path, before, after, encoding):
    path = tmp_path / "s.labels.yaml"
    path.write_bytes(before.encode(encoding))
    set_label(path, KEY, LABEL)
    assert path.read_bytes().decode(encoding) == after
    assert {entry.key: entry.label for entry in read_entries(path)}[KEY] == LABEL


def test_a_file_that_cannot_be_read_is_left_alone(tmp_path):
    path = tmp_path / "s.labels.yaml"
    path.write_text("whale: 3\n")
    with pytest.raises(ConfigError, match="is no feature's number"):
        set_label(path, KEY, LABEL)
    assert path.read_text() == "whale: 3\n"
