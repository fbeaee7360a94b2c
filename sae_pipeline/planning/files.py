"""Building `files/<name>`."""

from collections import defaultdict

from sae_pipeline.errors import DataError
from sae_pipeline.planning.scan import Scan, Scanner
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.listing import LISTING, write_lines


def build_files(draft: Draft, scanner: Scanner, scan: Scan) -> None:
    source, manifest = scanner.source, draft.manifest
    write_lines(draft.folder / LISTING, (file._asdict() for file in scanner.listed()))
    parts: dict[str, str] = defaultdict(str)
    for file in scanner.listed():
        parts[file.root] = fingerprint(parts[file.root], file.path, file.digest)
    for label, root in source.roots.items():
        if label not in parts:
            raise DataError(
                f"{source.where}: {root} holds no {source.wanted} files. Add some, or correct the path. "
                "What was built before is untouched."
            )
    manifest.parts = dict(parts)
    manifest.details = {"files": scan.files, "raw_bytes": scan.size, "ignored": scan.ignored}
    manifest.work = {"computed": scan.unread_files, "reused": scan.files - scan.unread_files}
