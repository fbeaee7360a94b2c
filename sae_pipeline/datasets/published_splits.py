"""The splits that a data set was published with, from the names of its files and folders.

The words and their separators are those of the Hugging Face hub, as in `test/`, `val2017/`, `dev.csv`,
`wiki.valid.txt` and `test-00000-of-00002.parquet`. A name that merely has such a word, as `blood_test.csv` does, is
no split. What tells them apart is the names beside it.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sae_pipeline.config.suffixes import PICTURES, RECORDS, split_suffix
from sae_pipeline.engine.store.origins import label_of

_TRAINING = {"train", "training"}
_HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}
_ALSO_TOPICS = {"testing", "evaluation"}
_FILLERS = {"of", "set", "split", "data", "dataset", "part", "shard"}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_FEW_NAMES = 4
"""Among more texts than this, a `test.txt` with no `train.txt` is one more document."""


def _words(name: str) -> list[str]:
    return [word for word in _SEPARATORS.split(name.lower()) if word]


def split_folder(name: str) -> str | None:
    """`train` or `val`, for a folder that is named for a split and nothing else."""
    word = " ".join(_words(name))
    if word in _TRAINING:
        return "train"
    return "val" if word in _HELD_OUT else None


class _Name(NamedTuple):
    """Of a file, or of a folder, which ends in a slash."""

    text: str
    split_words: frozenset[str]
    other_words: frozenset[str]
    form: str

    @classmethod
    def of(cls, text: str) -> "_Name":
        form, compression = ("", "") if text.endswith("/") else split_suffix(text)
        stem = text.rstrip("/").lower().removesuffix(compression).removesuffix(form)
        words = frozenset(_words(stem))
        split_words = frozenset() if form in PICTURES else words & (_TRAINING | _HELD_OUT)
        return cls(text, split_words, words - split_words - _FILLERS, form)

    @property
    def says_training(self) -> bool:
        return bool(self.split_words) and self.split_words <= _TRAINING

    @property
    def says_held_out(self) -> bool:
        return bool(self.split_words) and self.split_words <= _HELD_OUT


def _is_counterpart(name: _Name, training_words: Collection[frozenset[str]]) -> bool:
    """Whether a training split has this name with another split word. One of the two may say more."""
    if name.other_words in training_words:
        return True
    if name.form not in RECORDS:
        return False
    return any(words <= name.other_words or name.other_words <= words for words in training_words)


def _stands_alone(name: _Name, names_beside: int) -> bool:
    """Whether it is a split although nothing beside it is named for training."""
    if name.other_words or name.split_words & _ALSO_TOPICS or name.text.endswith("/"):
        return False
    return name.form in RECORDS or names_beside <= _FEW_NAMES


class PublishedSplits:
    def __init__(self, paths: Collection[str]) -> None:
        self._is_held_out: dict[str, bool] = {}
        """For each file or folder that is a split, by its path."""
        self._doubtful: list[str] = []
        for folder, names in _names_by_folder(paths).items():
            self._judge(folder, names)
        held_out = {path for path in paths if self._is_held_out.get(self._split_of(path))}
        self.held_out = held_out if len(held_out) < len(paths) else set()
        """The paths of validation and test files, unless there are no others."""
        top_folders = {split_folder(path.partition("/")[0]) for path in paths if "/" in path}
        self._top_folders_are_splits = top_folders == {"train"} or {"train", "val"} <= top_folders

    def _judge(self, folder: str, texts: set[str]) -> None:
        """Finds the splits among one folder's files and subfolders."""
        names = [_Name.of(text) for text in texts]
        training = [name for name in names if name.says_training]
        training_words = {name.other_words for name in training}
        has_splits = False
        for name in (name for name in names if name.says_held_out):
            if _is_counterpart(name, training_words) or _stands_alone(name, len(names)):
                self._is_held_out[folder + name.text] = True
                has_splits = True
            elif name.form in RECORDS or (training and name.text.endswith("/")):
                self._doubtful.append(folder + name.text)
        if has_splits:
            self._is_held_out |= {folder + name.text: False for name in training}

    def _split_of(self, path: str) -> str:
        """The outermost folder on the path that is a split, or else the path itself."""
        folders = (path[: slash.end()] for slash in re.finditer("/", path))
        return next((folder for folder in folders if folder in self._is_held_out), path)

    def label_of(self, path: str) -> str | None:
        """The first folder within the split. Beside `train/` and `test/`, one such as `extra/` is a split too."""
        if self._top_folders_are_splits and "/" in path:
            return label_of(path.partition("/")[2])
        split = self._split_of(path)
        if split == path:
            return label_of(path)
        return label_of(path.removeprefix(split)) or label_of(split.rstrip("/"))

    def describe(self) -> str:
        """The held-out files and folders, for messages."""
        return _listed({self._split_of(path) for path in self.held_out})

    def describe_doubtful(self) -> str:
        """Those that have a held-out split's word, and are trained on. It is empty if there are none."""
        return _listed([path for path in self._doubtful if self._split_of(path) not in self._is_held_out])


def _names_by_folder(paths: Collection[str]) -> dict[str, set[str]]:
    found = defaultdict[str, set[str]](set)
    for path in paths:
        for name in re.finditer(r"[^/]+/?", path):
            found[path[: name.start()]].add(name[0])
    return found


def _listed(paths: Collection[str]) -> str:
    names = sorted(path.rstrip("/") for path in paths)
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
