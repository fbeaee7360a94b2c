"""`datasets/<name>`: tokens, pictures or prompts in litdata chunks."""

from collections.abc import Iterator, Mapping

from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.project import Project
from sae_pipeline.identities import Identities
from sae_pipeline.pipeline.checks import NOT_EMPTY, Check, Verdict
from sae_pipeline.pipeline.stage import Build, Estimate, Node, Stage
from sae_pipeline.store.manifest import Manifest


class Datasets(Stage):
    name, order, icon = "datasets", 2, "litdata"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (DatasetNode(name, config) for name, config in project.datasets.items())


STAGE = Datasets()


class DatasetNode(Node):
    facts = ("files", "duplicates")

    def __init__(self, name: str, config: Dataset) -> None:
        super().__init__(STAGE, name, config.settings(), [f"files/{name}"])
        self._config, self.where = config, f"datasets.{name}"
        self.description = f"{config.HOLDS}, split into train and val."
        self.input_names = config.tokenizer_name()

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        named = self._config.tokenizer_name()
        return {"tokenizer": identities.tokenizer(*named, f"{self.where}.tokenizer")} if named else {}

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, Check("all_files_read", "No file was skipped as unreadable.", _all_read, "warn")]

    def estimate(self, identities: Identities, earlier: Mapping[str, Estimate]) -> Estimate:
        if (scan := identities.scans.get(self.parents[0])) is None:
            return Estimate()
        return Estimate(size=scan.files * sum(3 * side**2 for side in self._config.image_sizes()) or scan.size)

    def build(self, build: Build) -> None:
        from sae_pipeline.datasets.build import build_dataset

        files = build.parent(self.parents[0])
        build_dataset(build.draft(self.key), self._config, build.identities.root, files, build.runtime)


def _all_read(manifest: Manifest) -> Verdict:
    names = "; ".join(f"{file['path']}: {file['reason']}" for file in manifest.skipped[:20])
    return not manifest.skipped, f"{len(manifest.skipped):,} skipped: {names}" if names else "No file was skipped"
