"""A raw file's documents as they were written, each with its other columns."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sae_pipeline.config.datasets import ChatDataset, Dataset, ImageDataset, TextDataset
from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.chat.conversations import chat_fields
from sae_pipeline.datasets.chat.messages import BadConversation, conversation_of
from sae_pipeline.datasets.decoder import BadFileError, Notes
from sae_pipeline.datasets.images.archives import packed_pictures
from sae_pipeline.datasets.records.formats import plain_text, records
from sae_pipeline.datasets.records.record import Record
from sae_pipeline.datasets.records.streams import MAX_RECORD_BYTES, TOO_LONG
from sae_pipeline.datasets.text.documents import plain, text_fields
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.records import WHOLE_FILE


class Entry(NamedTuple):
    record: int
    content: Any
    """A text, token ids, a chat's turns, a picture's bytes or its file. None if the record has nothing."""
    text: str
    """As a person reads it. A picture has none."""
    row: Record | None = None

    @property
    def columns(self) -> Mapping[str, Any]:
        """All but the document's own, with the names of numbered classes."""
        if self.row is None:
            return {}
        return {name: value for name, value in self.row.named_fields.items() if name != self.row.field}


def entries(file: RawFile, config: Dataset, notes: Notes) -> Iterator[Entry]:
    """Bad records go to `notes`. Raises `BadFileError`."""
    if isinstance(config, ImageDataset):
        return _pictures(file, config, notes)
    if isinstance(config, ChatDataset):
        return _chats(file, config, notes)
    assert isinstance(config, TextDataset)
    return _texts(file, config, notes)


def _texts(file: RawFile, config: TextDataset, notes: Notes) -> Iterator[Entry]:
    if file.form not in RECORDS:
        text = ""
        for block in plain_text(file, config.encoding, notes):
            text += block
            if len(text) > MAX_RECORD_BYTES:
                raise BadFileError(f"it is one document, and {TOO_LONG}; split it")
        yield Entry(WHOLE_FILE, text if text.strip() else None, text)
        return
    for row in records(
        file, text_fields(config.text_field)._replace(takes_all=True, may_lack=True), config.encoding, notes
    ):
        notes.accept(row.size)
        value = row.fields.get(row.field)
        if isinstance(value, list) and set(map(type, value)) == {int}:
            yield Entry(row.number, value, " ".join(map(str, value)), row)
        else:
            text = "" if value is None else plain(str(value))
            yield Entry(row.number, text if text.strip() else None, text, row)


def _chats(file: RawFile, config: ChatDataset, notes: Notes) -> Iterator[Entry]:
    for row in records(file, chat_fields(config.messages_field)._replace(takes_all=True), config.encoding, notes):
        try:
            turns = conversation_of(row.fields, row.field).messages
        except BadConversation as bad:
            notes.reject(f"in {row.where}, {row.field!r} {bad}", row.size)
            yield Entry(row.number, None, "", row)
            continue
        notes.accept(row.size)
        yield Entry(row.number, turns, "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns), row)


def _pictures(file: RawFile, config: ImageDataset, notes: Notes) -> Iterator[Entry]:
    if file.form not in RECORDS:
        yield Entry(WHOLE_FILE, file, "")
        return
    for picture in packed_pictures(file, config, notes, takes_all=True):
        member = Record(picture.where, 0, {"name": picture.where, "label": picture.label}, "", picture.record)
        yield Entry(picture.record, picture.content, "", picture.row or member)
