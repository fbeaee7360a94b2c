"""Building `files/<name>`."""

from collections import defaultdict

from sae_pipeline.engine.files.details import FilesDetails
from sae_pipeline.engine.files.scan import Scan, Scanner
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.listing import LISTING, write_lines


def build_files(draft: Draft, scanner: Scanner, scan: Scan) -> None:
    manifest = draft.manifest
    write_lines(draft.folder / LISTING, (file._asdict() for file in scanner.listed()))
    parts: dict[str, str] = defaultdict(str)
    for file in scanner.listed():
        parts[file.root] = fingerprint(parts[file.root], file.path, file.digest)
    manifest.parts = dict(parts)
    FilesDetails(
        files=scan.files,
        raw_bytes=scan.size,
        ignored=scan.ignored,
        commits=scan.commits or None,
        passed_over=scan.warnings,
    ).add_to(manifest)
    manifest.warnings += scan.notices
    manifest.work = {"computed": scan.unread_files, "reused": scan.files - scan.unread_files}
