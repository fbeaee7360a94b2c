"""`files/<name>`: the raw files of a dataset or an imported set, listed with their hashes."""

from collections.abc import Iterator
from pathlib import Path

from sae_pipeline.config.project import Project
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.engine.files.build import build_files
from sae_pipeline.engine.files.details import FilesDetails
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Node, Stage
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import DataError


class Files(Stage):
    name = "files"
    order = 1
    icon = "file"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (FilesNode(name, files) for name, files in project.raw_files().items())


STAGE = Files()


class FilesNode(Node):
    description = "Raw files, listed with content hashes."
    facts = ("files", "ignored")

    def __init__(self, name: str, files: RawFiles) -> None:
        super().__init__(STAGE, name, {"kind": files.kind})
        self._files = files
        self.input_names = files.as_written
        self.where = files.where

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        files = self._files
        digest = identities.scan(self.key, files)
        scan = identities.scans[self.key]
        for label in (*files.roots, *files.urls):
            if label not in scan.roots:  # such as a mount point with nothing mounted
                filters = " that `include` and `exclude` allow" if files.include or files.exclude else ""
                said = "".join(f" {notice}" for notice in scan.notices)
                raise DataError(
                    f"{files.where}: {files.shown(label)} holds no {files.wanted} files{filters}. Add some, or correct "
                    f"the path. What was built before is untouched.{said}"
                )
        return {"raw files": digest}

    def notices(self, identities: Identities) -> list[str]:
        return identities.scans[self.key].notices

    def checks(self) -> list[Check]:
        passed_over = Check("nothing_passed_over", "No data is left unread without being asked.", _all_taken, "warn")
        if self._files.formats:
            return [NOT_EMPTY, passed_over]
        return [NOT_EMPTY]

    def raw_paths(self) -> list[Path]:
        return [root for label, root in self._files.roots.items() if label not in self._files.patterns]

    def build(self, build: Build) -> None:
        draft = build.draft(self.key)
        build_files(draft, Scanner(draft.store, self.key, self._files), build.identities.scans[self.key])


def _all_taken(manifest: Manifest) -> Verdict:
    passed_over = FilesDetails.of(manifest).passed_over
    if passed_over is None:
        passed_over = manifest.warnings
    return not passed_over, " ".join(manifest.warnings) or "Nothing was passed over"
