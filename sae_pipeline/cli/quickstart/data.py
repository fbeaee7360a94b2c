"""Telling what kind of data a path holds."""

from collections import Counter
from pathlib import Path

from sae_pipeline.config.datasets import ImageDataset, TextDataset
from sae_pipeline.config.paths import without_secrets
from sae_pipeline.config.suffixes import PICTURES, RECORDS, TAR
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import DataError

_KIND_OF_FIELD = {
    "messages": "chat",
    "conversations": "chat",
    "conversation": "chat",
} | dict.fromkeys(("image", "img", "jpg", "png", "webp"), "images")


def describe_data(data: str, folder: Path) -> tuple[str, dict[str, str]]:
    """Its kind and further keys, by the kind of file that holds the most bytes, and by the first record's fields."""
    from sae_pipeline.datasets.decoder import BadFileError, Notes
    from sae_pipeline.datasets.records.formats import records
    from sae_pipeline.datasets.records.record import Fields, label_in
    from sae_pipeline.engine.files.raw_file import RawFile, RawFolder

    largest = dict[str, RawFile]()
    sizes = Counter[str]()
    for config in (TextDataset(kind="text", path=data), ImageDataset(kind="images", path=data)):
        files = config.raw_files(Path.cwd(), "DATA")
        scanner = Scanner(Store(folder / "artifacts"), "files/data", files, read_only=True)
        found = list(scanner.found())
        if found:
            sizes[config.kind] = sum(file.size for file in found)
            largest[config.kind] = RawFolder(scanner).file(max(found, key=lambda file: file.size))
    if not sizes:
        said = "".join(f" {warning}" for warning in scanner.survey().warnings if "Audio" in warning)
        raise DataError(f"DATA: {without_secrets(data)} holds no text, chat or image files. Correct the path.{said}")
    file = largest[sizes.most_common(1)[0][0]]
    if file.form in (*PICTURES, TAR) or file.form not in RECORDS:
        return "images" if file.form in (*PICTURES, TAR) else "text", {}
    try:
        fields = Fields("text_field", (*_KIND_OF_FIELD, "text", "input_ids", "token_ids", "tokens"), ("label",), "text")
        notes = Notes()
        first = next(records(file, fields, None, notes), None)
    except BadFileError as error:
        raise DataError(f"DATA: {file}: {error}. For other fields, start from `sae-pipeline init`.") from None
    if first is None:
        raise DataError(
            f"DATA: {file}: {notes.reason or 'it is empty'}. For other fields, start from `sae-pipeline init`."
        )
    return _KIND_OF_FIELD.get(first.field, "text"), {"label_field": "label"} if label_in(
        first.fields, ("label",)
    ) else {}
