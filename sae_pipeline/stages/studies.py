"""`studies/<name>`: what sets some documents apart, with a test of each finding."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.pipeline.stage import Build, Node, Stage
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.listing import read_listing
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes.as_parent import check_code_unchanged, open_checkpoint, version_of

if TYPE_CHECKING:
    from sae_pipeline.analysis.studies.corpus import Corpus
    from sae_pipeline.analysis.studies.label_check import Reader

_ANSWERS = "answers.jsonl"
_WAYS_OF_READING = {
    "identity": "model",
    "site": "site",
    "policy": "positions or `prompt`",
    "items": "dataset's `context`, tokenizer or resolution",
}
"""What must be the same in two corpora, or their rows would differ whatever their documents."""


class Studies(Stage):
    name = "studies"
    order = 8
    icon = "html"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (StudyNode(name, project) for name in project.studies)


STAGE = Studies()


class StudyNode(Node):
    description = "What sets some documents apart, with each finding tested on other documents."
    facts = ("documents", "tested", "confirmed")
    devices = 1

    def __init__(self, name: str, project: Project) -> None:
        self._config = project.studies[name]
        self._project = project
        self._sae = project.saes[self._config.sae]
        self._datasets = dict(zip(project.sources_of(name), project.datasets_of(name), strict=True))
        self._of_sae = [f"{stage}/{self._config.sae}" for stage in ("saes", "features", "labels")]
        sites = [site for source in self._datasets for site in self._sae.read_sites(source)]
        rows = [f"memmaps/{site}" for site in (*sites, *self._sae.sources)]
        fingerprinted = dict.fromkeys([*self._of_sae, *rows, *(f"datasets/{each}" for each in self._datasets.values())])
        super().__init__(
            STAGE,
            name,
            self._config.settings(),
            [*fingerprinted, *(f"files/{each}" for each in self._datasets.values())],
        )
        self.fingerprinted = tuple(fingerprinted)
        self.edges = (self._of_sae[-1], *(f"memmaps/{site}" for site in sites if site not in self._sae.sites))
        self.where = f"studies.{name}"

    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    def metadata(self, artifact: Artifact) -> dict[str, Any]:
        return {"study": Path("index.html")} | super().metadata(artifact)

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.features.reader import Features
        from sae_pipeline.analysis.studies.build import build_findings
        from sae_pipeline.analysis.studies.documents import Documents
        from sae_pipeline.analysis.studies.findings import Halves
        from sae_pipeline.web.study import write_study

        checkpoint, features, labels = self._of_sae
        check_code_unchanged(build, self.key, [checkpoint])
        if self._config.between:
            self._check_alike(build)
        where = f"{self.where}.{'by' if self._config.by else 'between'}"
        corpora = [self._corpus(build, source) for source in self._datasets]
        documents = Documents(corpora, self._config.by, where, build.runtime)
        halves = Halves(documents, where)
        table = Features(build.parent(features), build.parent(labels)).table

        draft = build.draft(self.key)
        chat = self._sae.labels
        has_pictures = any(each.dataset.modality.has_pictures for each in corpora)
        can_ask = chat.generate and chat.model and (chat.url or not has_pictures)
        with build.runtime.lease(1) as (device, *_):
            sae = open_checkpoint(build, checkpoint).to(device)
            open_reader = partial(self._reader, build, device) if can_ask else None
            result = build_findings(draft, documents, halves, sae, table, open_reader, build.runtime)
        if (draft.work / _ANSWERS).exists():
            shutil.move(draft.work / _ANSWERS, draft.folder / _ANSWERS)
        write_study(draft.folder, self._config, result, "pictures" if has_pictures else "documents")

    def _check_alike(self, build: Build) -> None:
        def way_of(source: str) -> dict[str, Any]:
            record = MemmapDetails.of(build.parent(f"memmaps/{source}")).source
            policy = {key: value for key, value in record.get("policy", {}).items() if key != "dtype"}
            return record | {"policy": policy}

        first, *others = self._datasets
        for other in others:
            for key in (key for key in _WAYS_OF_READING if way_of(first)[key] != way_of(other)[key]):
                raise ConfigError(
                    f"{self.where}.between: {first} and {other} differ in their {_WAYS_OF_READING[key]}, which would "
                    "show as findings. Give both the same."
                )
        known = [way_of(source) for source in self._sae.sources if "identity" in way_of(source)]
        if known and all(any(each[key] != way_of(first)[key] for key in ("identity", "site")) for each in known):
            raise ConfigError(
                f"{self.where}.between: {first} is not of the model and site of saes.{self._config.sae}. Correct it."
            )

    def _corpus(self, build: Build, source: str) -> "Corpus":
        from sae_pipeline.activations.storage.paired import open_rows
        from sae_pipeline.analysis.studies.corpus import Corpus
        from sae_pipeline.datasets.whole_documents import units_for
        from sae_pipeline.engine.files.raw_file import RawFolder

        name = self._datasets[source]
        config = self._project.datasets[name]
        set_name = source.partition("/")[0]
        harvest = self._project.activations[set_name]
        assert isinstance(harvest, HarvestedSet)
        files = config.raw_files(self._project.root, f"datasets.{name}")
        return Corpus(
            set_name,
            config,
            RawFolder(Scanner(build.identities.store, f"files/{name}", files, read_only=True)),
            list(read_listing(build.parent(f"files/{name}"))),
            units_for(harvest, build.parent(f"datasets/{name}")),
            open_rows([build.parent(f"memmaps/{site}") for site in self._sae.read_sites(source)], None),
        )

    def _reader(self, build: Build, device: str) -> "Reader":
        """The chat model that wrote the SAE's labels. Its earlier answers were paid for, and are used again."""
        from sae_pipeline.analysis.labels.chat import Answers
        from sae_pipeline.analysis.labels.endpoint import Endpoint
        from sae_pipeline.analysis.labels.local_chat import LocalChat
        from sae_pipeline.analysis.labels.makers import chat_maker
        from sae_pipeline.analysis.studies.label_check import Reader

        config = self._sae.labels
        name = str(config.model)
        where = f"saes.{self._config.sae}.labels"
        inputs = build.parent(self._of_sae[-1]).manifest.inputs
        draft = build.draft(self.key)
        journal = draft.work / _ANSWERS
        previous = draft.reusable(_ANSWERS)
        if draft.starts_afresh:
            journal.unlink(missing_ok=True)
        elif previous and not journal.exists():
            shutil.copyfile(previous.folder / _ANSWERS, journal)
        maker = chat_maker(config, inputs)
        if config.url:
            return Reader(Endpoint(config, where), name, maker, Answers(journal), config.concurrency)
        model = Pretrained.of(name, inputs["model"], self._project.path(name), f"{where}.model")
        return Reader(LocalChat(model, device), name, maker, Answers(journal), 1)
