"""What a file's name says about how it is read."""

COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".br", ".zip")
PLAIN = (".txt", ".md", ".markdown")
JSON = (".jsonl", ".ndjson", ".json")
SHEETS = (".csv", ".tsv")
TABLES = (".parquet", ".arrow", ".feather")
TAR = ".tar"
PICTURES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
AUDIO = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aiff", ".wma")
RECORDS = (*JSON, *SHEETS, *TABLES, TAR)
"""Files that hold many documents or pictures."""


def split_suffix(path: str) -> tuple[str, str]:
    """The format and the compression, in lower case: `a.JSON.gz` gives `.json` and `.gz`. Either may be empty."""
    stem, last = _last_suffix(path.rpartition("/")[2].lower())
    if last == ".tgz":
        return TAR, ".gz"
    if last in COMPRESSIONS:
        return (_last_suffix(stem)[1], last)
    return (last, "")


def _last_suffix(name: str) -> tuple[str, str]:
    stem, dot, last = name.rpartition(".")
    return (stem, dot + last) if stem else (name, "")
