"""Which side of the split a dataset's units fall on, and which class a file's place gives them."""

from collections.abc import Iterable

from sae_pipeline.config.datasets import DEFAULT_VAL_FRACTION, Dataset
from sae_pipeline.config.suffixes import RECORDS, split_suffix
from sae_pipeline.datasets.images.layout import SPLIT_FOLDERS, TRAIN_FOLDER, first_folder, has_split_folders
from sae_pipeline.errors import DataError
from sae_pipeline.store import units
from sae_pipeline.store.listing import ListedFile
from sae_pipeline.store.origins import Place, label_of


class Splits:
    def __init__(self, config: Dataset, listing: Iterable[ListedFile]) -> None:
        self._config, self._has_pictures = config, bool(config.image_sizes())
        paths = [file.path for file in listing if file.root == "path"] if self._has_pictures else []
        self._has_split_folders = has_split_folders(paths)
        self._by_folder = (
            self._has_split_folders
            and not config.val_path
            and config.val_fraction == DEFAULT_VAL_FRACTION
            and any(map(_is_in_a_held_out_folder, paths))
        )
        self.by_file = bool(config.val_path) or self._by_folder
        self.fraction = 0 if self.by_file else config.val_fraction
        """The chance of each unit to be held out."""
        self.share_of_cap = (config.val_fraction or DEFAULT_VAL_FRACTION) if self.by_file else config.val_fraction

    def is_held_out(self, file: ListedFile) -> bool:
        return file.root == "val_path" or (self._by_folder and _is_in_a_held_out_folder(file.path))

    def place(self, file: ListedFile, label: str | None) -> Place:
        """`label` is the record's own."""
        if label or (self._has_pictures and split_suffix(file.path)[0] in RECORDS):
            return [file.path, label]
        if self._has_split_folders and first_folder(file.path) in SPLIT_FOLDERS:
            return [file.path, label_of(file.path.partition("/")[2])]
        return file.path

    def assign(self, wanted: units.Table, where: str) -> list[str]:
        """For units that are already marked if their file is held out. Returns warnings."""
        if not self.by_file:
            return units.assign_splits(wanted, self.fraction, where)
        holdout = "the val folder" if self._by_folder else "`val_path`"
        if wanted["split"].all():
            raise DataError(f"{where}: all data in `path` is also under {holdout}, so none is left to train on.")
        if not wanted["split"].any():
            raise DataError(f"{where}: {holdout} holds no readable data. Add some, or use `val_fraction`.")
        return []


def _is_in_a_held_out_folder(path: str) -> bool:
    return "/" in path and first_folder(path) != TRAIN_FOLDER
