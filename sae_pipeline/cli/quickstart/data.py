"""Telling what kind of data a path holds, without a project."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sae_pipeline.config.datasets import ChatDataset, Dataset, ImageDataset, TextDataset
from sae_pipeline.config.paths import without_secrets
from sae_pipeline.config.studies import FOLDER
from sae_pipeline.config.suffixes import PICTURES, RECORDS, TAR
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.entries import Entry, entries
from sae_pipeline.datasets.records.formats import records
from sae_pipeline.datasets.records.record import Fields, Record, label_in
from sae_pipeline.engine.files.raw_file import RawFile, RawFolder
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import DataError

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_IMAGE_FIELDS = ("image", "img", "jpg", "png", "webp")
_TEXT_FIELDS = ("text", "input_ids", "token_ids", "tokens")
_ROWS_LOOKED_AT = 200


class GivenData:
    """Its kind goes by the files that hold the most bytes, and by the first record's fields."""

    def __init__(
        self, data: str, text: str | None = None, usual_columns: Sequence[str] = (), beside: str | None = None
    ) -> None:
        """Without a `text` column, it takes a usual one, or else the wordiest in a table that has `beside`."""
        self.first: Record | None = None
        self.config: Dataset = TextDataset(kind="text", path=data)
        pictures = ImageDataset(kind="images", path=data)
        self.files, warnings = _files_of(self.config)
        picture_files, _ = _files_of(pictures)
        files = max(self.files, picture_files, key=lambda own: sum(file.listed.size for file in own))
        if not files:
            said = "".join(f" {warning}" for warning in warnings if "Audio" in warning)
            raise DataError(
                f"DATA: {without_secrets(data)} holds no text, chat or image files. Correct the path.{said}"
            )
        self._largest = max(files, key=lambda file: file.listed.size)

        if self._largest.form in RECORDS and self._largest.form != TAR:
            self.first = self._first_record(text, usual_columns, beside)
        elif text:
            raise DataError(f"--text: {self._largest} has no columns. Leave the flag out.")
        field = self.first.field if self.first else ""
        if self._largest.form in (*PICTURES, TAR) or (field in _IMAGE_FIELDS and not text):
            self.config = pictures
            self.files = picture_files
        elif field in _CHAT_FIELDS and not text:
            self.config = ChatDataset(kind="chat", path=data)
            self.files, _ = _files_of(self.config)
        elif field and field not in _TEXT_FIELDS:
            self.config = TextDataset(kind="text", path=data, text_field=field)

    def _first_record(self, text: str | None, usual_columns: Sequence[str], beside: str | None) -> Record:
        wanted = (text,) if text else (*_CHAT_FIELDS, *_IMAGE_FIELDS, *usual_columns, *_TEXT_FIELDS)
        try:
            first = self._sample(Fields("--text", wanted, ("label",), text or "text"), 1)[0]
            if text or first.field not in (*_CHAT_FIELDS, *_IMAGE_FIELDS) or _holds_its_kind(first):
                return first
            return self._sample(Fields("--text", (*usual_columns, *_TEXT_FIELDS), ("label",), "text"), 1)[0]
        except DataError:
            if text or not beside or beside == FOLDER:
                raise
        sample = self._sample(Fields("--by", (beside,), takes_all=True), _ROWS_LOOKED_AT)
        words = Counter[str]()
        for row in sample:
            texts = {name: value for name, value in row.fields.items() if isinstance(value, str) and name != row.field}
            words.update({name: value.count(" ") + len(value) // 10 for name, value in texts.items()})
        if not words:
            raise DataError(f"DATA: {self._largest} has no column of text beside {beside!r}. Name one with --text.")
        return sample[0]._replace(field=words.most_common(1)[0][0])

    def _sample(self, fields: Fields, count: int) -> list[Record]:
        notes = Notes()
        try:
            sample = list(itertools.islice(records(self._largest, fields, None, notes), count))
        except BadFileError as error:
            raise DataError(f"DATA: {self._largest}: {error}.") from None
        if not sample:
            raise DataError(f"DATA: {self._largest}: {notes.reason or 'it is empty'}.")
        return sample

    def keys(self, label: str | None = None) -> dict[str, str]:
        """Those of its dataset in a project file, apart from `kind` and `path`."""
        keys = {}
        if isinstance(self.config, TextDataset) and self.config.text_field != "text":
            keys["text_field"] = self.config.text_field
        if label and (self.config.kind == "chat" or self._largest.form not in RECORDS):
            raise DataError("--label is for tables of texts or pictures. In folders, the subfolder is the label.")
        if label and self.first:
            self._sample(Fields("--label", (label,)), 1)
        has_usual_label = self.config.kind == "text" and self.first and label_in(self.first.fields, ("label",))
        if label or has_usual_label:
            keys["label_field"] = label or "label"
        return keys

    def entries(self) -> Iterator[tuple[RawFile, Entry]]:
        """Those with content. A build reports the files that cannot be read."""
        for file in self.files:
            with suppress(BadFileError):
                yield from ((file, each) for each in entries(file, self.config, Notes()) if each.content is not None)


def _holds_its_kind(record: Record) -> bool:
    """A column `image` may hold URLs, and a column `messages` a count."""
    value = record.fields[record.field]
    if record.field in _IMAGE_FIELDS:
        return isinstance(value, bytes | dict)
    return isinstance(value, list | dict) or str(value).lstrip().startswith("[")


def _files_of(config: Dataset) -> tuple[list[RawFile], list[str]]:
    """With the warnings of the listing."""
    with tempfile.TemporaryDirectory() as empty:
        scanner = Scanner(Store(Path(empty)), "files/data", config.raw_files(Path.cwd(), "DATA"), read_only=True)
        found = list(scanner.found())
        return list(map(RawFolder(scanner).file, found)), [] if found else scanner.survey().warnings
