"""Which side of the split a dataset's units fall on, and which class a file's place gives them."""

from collections.abc import Iterable

from sae_pipeline.config.datasets import DEFAULT_VAL_FRACTION, Dataset
from sae_pipeline.config.suffixes import RECORDS, split_suffix
from sae_pipeline.datasets.published_splits import PublishedSplits
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.listing import ListedFile
from sae_pipeline.engine.store.origins import Place, label_of
from sae_pipeline.errors import DataError


class Splits:
    def __init__(self, config: Dataset, listing: Iterable[ListedFile]) -> None:
        self._config = config
        self._has_pictures = bool(config.image_sizes())
        self.published = PublishedSplits([file.path for file in listing if file.root == "path"])
        self.is_published = bool(self.published.held_out) and config.takes_published_splits
        """The holdout is that of the files' names."""
        self.by_file = bool(config.val_path) or self.is_published
        self.fraction = 0 if self.by_file else config.val_fraction
        """The chance of each unit to be held out."""
        self.share_of_cap = (config.val_fraction or DEFAULT_VAL_FRACTION) if self.by_file else config.val_fraction

    def is_held_out(self, file: ListedFile) -> bool:
        return file.root == "val_path" or (self.is_published and file.path in self.published.held_out)

    def place(self, file: ListedFile, label: str | None) -> Place:
        """`label` is the record's own."""
        if label or (self._has_pictures and split_suffix(file.path)[0] in RECORDS):
            return [file.path, label]
        own = self.published.label_of(file.path)
        if own != label_of(file.path) and file.root == "path":
            return [file.path, own]
        return file.path

    def assign(self, wanted: units.Table, where: str) -> list[str]:
        """For units that are already marked if their file is held out. Returns warnings."""
        warnings = []
        if self.published.held_out and not self.is_published:
            key = "val_path" if self._config.val_path else "val_fraction"
            warnings.append(
                f"{self.published.describe()} may be a published holdout, and is split like the rest since `{key}` "
                f"is set. Remove `{key}` to hold it out, or name it in `exclude`."
            )
        if self._config.takes_published_splits and (doubtful := self.published.describe_doubtful()):
            warnings.append(
                f"{doubtful} is trained on, since nothing beside it shows that its name means a split. If it is a "
                "holdout, name it in `val_path`."
            )
        if not self.by_file:
            return warnings + units.assign_splits(wanted, self.fraction, where)
        holdout = self.published.describe() if self.is_published else "`val_path`"
        if wanted["split"].all():
            raise DataError(f"{where}: all data in `path` is also under {holdout}, so none is left to train on.")
        if not wanted["split"].any():
            raise DataError(f"{where}: {holdout} holds no readable data. Add some, or use `val_fraction`.")
        if self.is_published and (wanted["split"] == units.VAL).mean() > 0.5:
            warnings.append(f"Most of the data is held out, as {holdout}. To train on it too, set `val_fraction`.")
        return warnings
