"""ImageNet's layout: a folder per split, and in each a folder per class."""

from collections.abc import Iterable

TRAIN_FOLDER = "train"
SPLIT_FOLDERS = (TRAIN_FOLDER, "val", "valid", "validation", "test")


def first_folder(path: str) -> str:
    return path.partition("/")[0].lower()


def has_split_folders(paths: Iterable[str]) -> bool:
    folders = {first_folder(path) for path in paths if "/" in path}
    return TRAIN_FOLDER in folders and folders.issubset(SPLIT_FOLDERS)
