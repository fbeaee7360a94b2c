"""`files/<name>`: the raw files of a dataset or an imported set, listed with their hashes."""

from collections.abc import Iterator
from pathlib import Path

from sae_pipeline.config.project import Project
from sae_pipeline.config.raw_files import RawFiles
from sae_pipeline.datasets.files.build import build_files
from sae_pipeline.datasets.files.scan import Scanner
from sae_pipeline.errors import DataError
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.stage import Build, Node, Stage


class Files(Stage):
    name, order, icon = "files", 1, "file"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (FilesNode(name, files) for name, files in project.raw_files().items())


STAGE = Files()


class FilesNode(Node):
    description = "Raw files, listed with content hashes."
    facts = ("files", "ignored")

    def __init__(self, name: str, files: RawFiles) -> None:
        super().__init__(STAGE, name, {"kind": files.kind})
        self._files, self.input_names = files, files.as_written

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        digest = identities.scan(self.key, self._files)
        for label, root in self._files.roots.items():
            if label not in identities.scans[self.key].roots:  # such as a mount point with nothing mounted
                raise DataError(
                    f"{self._files.where}: {root} holds no {self._files.wanted} files. Add some, or correct the path. "
                    "What was built before is untouched."
                )
        return {"raw files": digest}

    def raw_paths(self) -> list[Path]:
        return list(self._files.roots.values())

    def build(self, build: Build) -> None:
        draft = build.draft(self.key)
        build_files(draft, Scanner(draft.store, self.key, self._files), build.identities.scans[self.key])
