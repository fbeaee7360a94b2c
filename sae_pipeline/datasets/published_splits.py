"""The splits that a data set was published with, from the names of its files and folders.

The words and their separators are those of the Hugging Face hub, as in `test/`, `val2017/`, `dev.csv`,
`wiki.valid.txt` and `test-00000-of-00002.parquet`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sae_pipeline.config.suffixes import RECORDS, split_suffix
from sae_pipeline.store.origins import label_of

_TRAINING = {"train", "training"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}
_SEPARATORS = re.compile(r"[-._ 0-9]+")


def _words(name: str) -> list[str]:
    return [word for word in _SEPARATORS.split(name.lower()) if word]


def split_folder(name: str) -> str | None:
    """`train` or `val`, for a folder that is named for a split and nothing else."""
    word = " ".join(_words(name))
    return "train" if word in _TRAINING else "val" if word in _HELD_OUT else None


class _Mention(NamedTuple):
    is_held_out: bool
    parent: str
    name: str
    """The outermost folder or file name of a path that names one split."""


def _mention(path: str) -> _Mention | None:
    names = path.split("/")
    for depth, name in enumerate(names):
        words = set(_words(name))
        if words.isdisjoint(_TRAINING) != words.isdisjoint(_HELD_OUT):
            return _Mention(words.isdisjoint(_TRAINING), "/".join(names[:depth]), name)
    return None


class PublishedSplits:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has the size of each file, by its path."""
        mentions = {path: mention for path in sizes if (mention := _mention(path))}
        training = {mention for mention in mentions.values() if not mention.is_held_out}
        beside_train = {mention.parent for mention in training if split_folder(mention.name)}
        # A few texts such as `train_station.txt` and `blood_test.txt` are no splits.
        are_most_named = 2 * sum(sizes[path] for path in mentions) >= sum(sizes.values())

        def is_sure(path: str, mention: _Mention) -> bool:
            if split_suffix(path)[0] in RECORDS and (training or _words(path.rpartition("/")[2])[0] in _HELD_OUT):
                return True
            is_split_folder = bool(split_folder(mention.name)) and mention.parent in beside_train
            return is_split_folder or (are_most_named and bool(training))

        held_out = {path for path, mention in mentions.items() if mention.is_held_out and is_sure(path, mention)}
        self.held_out = held_out if len(held_out) < len(sizes) else set()
        """The paths of validation and test files, unless there are no others."""
        top_folders = {split_folder(path.partition("/")[0]) for path in sizes if "/" in path}
        self._top_folders_are_splits = top_folders == {"train"} or {"train", "val"} <= top_folders

    def label_of(self, path: str) -> str | None:
        """The first folder that is no split. Beside `train/` and `test/`, one such as `extra/` is a split too."""
        if self._top_folders_are_splits and "/" in path:
            return label_of(path.partition("/")[2])
        *folders, name = path.split("/")
        if self.held_out:
            folders = [folder for folder in folders if not split_folder(folder)]
        return label_of("/".join([*folders, name]))

    def describe(self) -> str:
        """The held-out files and folders, for messages."""
        mentions = filter(None, map(_mention, self.held_out))
        names = sorted({f"{mention.parent}/{mention.name}".lstrip("/") for mention in mentions})
        return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
