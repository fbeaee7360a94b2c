"""Pictures and their labels, from webdataset tars and from tables."""

import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from sae_pipeline.config.datasets import ImageDataset
from sae_pipeline.config.suffixes import PICTURES, TAR
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.published_splits import split_folder
from sae_pipeline.datasets.records.record import Fields, Record, label_in
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG, opened
from sae_pipeline.datasets.records.tables import table_records
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.files.selection import is_litter
from sae_pipeline.engine.store.records import WHOLE_FILE
from sae_pipeline.errors import DataError

_IMAGE_FIELDS = ("image", "img", "jpg", "png", "webp")
_LABEL_FIELDS = ("label", "labels", "cls", "fine_label")
_LABEL_MEMBERS = ("cls", "cls.txt", "class", "label")
_MOST_MEMBERS = 16
"""Of one sample. More with one key are pictures that only have a dot in their names."""


class Packed(NamedTuple):
    where: str
    content: bytes
    label: str | None
    record: int = WHOLE_FILE
    """Its row in a table, or its place among a tar's pictures."""
    row: Record | None = None
    """Of a table."""


def packed_pictures(file: RawFile, config: ImageDataset, notes: Notes, takes_all: bool = False) -> Iterator[Packed]:
    labels = (config.label_field,) if config.label_field else _LABEL_FIELDS
    if file.form == TAR:
        found = _from_tar(file, labels, notes, config.takes_published_splits)
    else:
        fields = Fields("image_field", (config.image_field,) if config.image_field else _IMAGE_FIELDS, labels)
        found = _from_table(file, fields._replace(takes_all=takes_all), notes, needs_label=bool(config.label_field))
    for picture in found:
        notes.accept(len(picture.content))
        yield picture


def _from_table(file: RawFile, fields: Fields, notes: Notes, needs_label: bool) -> Iterator[Packed]:
    for record in table_records(file, fields, notes):
        if needs_label and fields.extra[0] not in record.fields:
            raise BadFileError(f"it has no column {fields.extra[0]!r}; correct `label_field`")
        value = record.fields[record.field]
        content = value.get("bytes") if isinstance(value, dict) else value
        if isinstance(content, bytes):
            yield Packed(record.where, content, label_in(record.named_fields, fields.extra), record.number, record)
        else:
            notes.reject(f"in {record.where}, {record.field!r} holds no picture's bytes", record.size)


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """By itself `tarfile` takes a cut or damaged header for the end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise BadFileError(f"it is cut short or damaged ({error}); copy it again") from None


def _members(file: RawFile, notes: Notes) -> Iterator[tuple[str, str, bytes]]:
    """The key, the rest of the name and the content of each picture and label."""
    with (
        opened(file, "it is not a whole tar") as stream,
        tarfile.open(mode="r|", fileobj=stream, tarinfo=_Header) as tar,
    ):
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, rest = name.partition(".")
            is_wanted = name.lower().endswith(PICTURES) or rest.lower() in (*_LABEL_MEMBERS, "json")
            if not member.isfile() or not is_wanted or any(map(is_litter, (*folder.split("/"), name))):
                continue
            if member.size > MAX_RECORD_BYTES:
                notes.reject(f"{member.name} {TOO_LONG}", member.size)
            elif content := tar.extractfile(member):
                yield folder + slash + stem, rest, content.read()


def _from_tar(file: RawFile, labels: tuple[str, ...], notes: Notes, minds_splits: bool) -> Iterator[Packed]:
    splits: set[str | None] = set()
    # webdataset would hold a whole sample in memory, and pictures such as `2024.01.jpg` may all share one key.
    for key, members in itertools.groupby(_members(file, notes), lambda member: member[0]):
        splits.add(next(filter(None, map(split_folder, key.split("/")[:-1])), None))
        if minds_splits and {"train", "val"} <= splits:
            raise DataError(
                f"{file} holds both training and held-out pictures, and a file is held out only as a whole. "
                "Unpack it, or set a `val_fraction` such as 0.1 to split all its pictures anew."
            )
        while sample := {rest: content for _, rest, content in itertools.islice(members, _MOST_MEMBERS)}:
            pictures = [rest for rest in sample if f".{rest.lower()}".endswith(PICTURES)]
            label = _sample_label(key, sample, labels)
            for rest in [each for each in pictures if "." not in each] or pictures:  # not `mask.png` beside `jpg`
                yield Packed(f"{key}.{rest}", sample[rest], label, notes.count_record())
    if not notes.records:
        raise BadFileError(notes.reason or "it holds no pictures")


def _sample_label(key: str, sample: dict[str, bytes], labels: tuple[str, ...]) -> str | None:
    try:
        stated = label_in(json.loads(sample["json"]), labels) if "json" in sample else None
    except ValueError:
        stated = None
    own = next((sample[rest].decode("utf-8", "replace").strip() for rest in _LABEL_MEMBERS if rest in sample), None)
    folder = key.rpartition("/")[0].rpartition("/")[2]
    return stated or own or (folder if folder and not split_folder(folder) else None)
