"""`labels/<name>`: each feature's label, who made it, and its score."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.analysis.details import LabelDetails
from sae_pipeline.analysis.labels import people
from sae_pipeline.config import labels as label_config
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.project import Project
from sae_pipeline.config.typed_text import read_typed_text
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.identities import Identities
from sae_pipeline.engine.pipeline.checks import NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store import retention
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import ConfigError
from sae_pipeline.stages.saes import stage as saes
from sae_pipeline.stages.saes.as_parent import version_of
from sae_pipeline.stages.saes.estimates import estimate_labels

if TYPE_CHECKING:
    from sae_pipeline.analysis.labels.makers import Pictures


class Labels(Stage):
    name = "labels"
    order = 6.2
    icon = "parquet"
    version = 2

    def nodes(self, project: Project) -> Iterator[Node]:
        return (LabelNode(name, project) for name in project.saes)

    def spared_versions(self, store: Store, key: str, count: int) -> list[Path]:
        """Also each chat model's labels of every stored training, which were paid for, and people's anchors."""
        sae = key.replace("labels/", "saes/", 1)
        trainings = {saes.STAGE.result_of(version.manifest) for version in store.readable_versions(sae)}
        newest: dict[tuple[str, str | None], Path] = {}
        for version in store.readable_versions(key):
            weights = LabelDetails.of(version).of_version.weights
            if weights in trainings:
                chat_model = version.manifest.config.get("model") if version.manifest.config["generate"] else None
                newest.setdefault((weights, chat_model), version.folder)
        return [*newest.values(), *retention.newest_earlier(store, key, count)]


STAGE = Labels()


class LabelNode(Node):
    description = "Each feature's label, who made it, and its score on unseen examples."
    facts = ("labelled", "mean_score", "unreliable", "by_people", "unplaced")

    def __init__(self, name: str, project: Project) -> None:
        self.config = project.saes[name].labels
        self._project = project
        sources = project.saes[name].sources
        datasets = {each: project.activations[each.partition("/")[0]].dataset_name() for each in sources}
        pictures = [each for each, data in datasets.items() if data and project.datasets[data].kind == "images"]
        self._pictures = f"memmaps/{pictures[0]}" if pictures and self.config.generate else None
        parents = [f"features/{name}", f"saes/{name}", *filter(None, [self._pictures])]
        super().__init__(STAGE, name, self.config.settings(), parents)
        self.where = f"saes.{name}.labels"
        self.edges = self.parents[:1]
        self._file = project.root / f"{name}{people.SUFFIX}"
        self._runs_chat = bool(self.config.generate and self.config.model and not self.config.url)
        self._embeds = self.config.generate and self.config.embedder is not False and any(datasets.values())
        self.devices = int(self._runs_chat or bool(self._pictures))

    def parent_input(self, parent: Manifest) -> str:
        return version_of(parent)

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        entries = people.read_entries(self._file)
        if not identities.read_only and any(entry.id is None for entry in entries):
            from sae_pipeline.analysis.labels.placing import id_finder

            people.pin_entries(self._file, id_finder(identities.store, self.name))
            entries = people.read_entries(self._file)
        self._entries = entries
        identities.changes_ns += [self._file.stat().st_ctime_ns] if self._file.exists() else []
        inputs = {self._file.name: fingerprint(entries)}
        if self._runs_chat:
            inputs["model"] = identities.named_model(str(self.config.model), f"{self.where}.model")
        if self._embeds and self.config.embedder:
            inputs["embedder"] = identities.named_model(self.config.embedder, f"{self.where}.embedder")
        if self._pictures and self.config.clip:
            inputs["clip"] = identities.named_model(self.config.clip, f"{self.where}.clip")
        return inputs | ({"vocabulary": fingerprint(self._words())} if self._pictures else {})

    def _words(self) -> list[str]:
        words = self.config.vocabulary or str(Path(people.__file__).with_name("vocabulary.txt"))
        lines = read_typed_text(self._project.path(words)).text.splitlines() if isinstance(words, str) else words
        found = list(dict.fromkeys(filter(None, map(str.strip, lines))))
        if len(found) < 2:
            raise ConfigError(f"{self.where}.vocabulary: it needs two or more words, one on each line. Add some.")
        return found

    def notices(self, identities: Identities) -> list[str]:
        notices = people.commented_out(self._file)
        if self.name == next(iter(self._project.saes)):
            files = sorted(self._project.root.glob("*.labels.y*ml"))
            notices += [
                f"{file} is not read. Name it after one SAE of the project, such as {self._file.name}."
                for file in files
                if file.name.removesuffix(people.SUFFIX) not in self._project.saes
            ]
        return notices

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, Check("all_placed", "Each of people's own labels has its feature.", _all_placed, "warn")]

    def estimate(self, asked: Estimating) -> Estimate:
        return estimate_labels(self.name, self.config, asked)

    def build(self, build: Build) -> None:
        from sae_pipeline.analysis.labels.build import build_labels
        from sae_pipeline.analysis.labels.makers import Makers

        draft = build.draft(self.key)
        features = build.parent(self.parents[0])
        draft.manifest.warnings += self.notices(build.identities)
        chat = self._pretrained("model", draft.manifest) if self._runs_chat else None
        pictures = self._for_pictures(build, draft.manifest) if self._pictures else None
        embedding = self._embedding(draft.manifest) if self._embeds else None
        with build.runtime.lease(1) if self.devices else nullcontext(["cpu"]) as (device, *_):
            makers = Makers(draft, self.config, self.where, features, chat, pictures, embedding, device, build.runtime)
            build_labels(makers, build.parent(self.parents[1]), self._entries, self._file.name)

    def _pretrained(self, key: str, manifest: Manifest) -> Pretrained:
        name = getattr(self.config, key)
        return Pretrained.of(name, manifest.inputs[key], self._project.path(name), f"{self.where}.{key}")

    def _embedding(self, manifest: Manifest) -> tuple[Pretrained, str]:
        """The embedder, and its identity."""
        if self.config.embedder:
            return self._pretrained("embedder", manifest), manifest.inputs["embedder"]
        default = label_config.DEFAULT_EMBEDDER
        return Pretrained(default, None, f"{self.where}.embedder", default), f"{default}@"

    def _for_pictures(self, build: Build, manifest: Manifest) -> "Pictures":
        from sae_pipeline.activations.storage.reader import Activations
        from sae_pipeline.analysis.labels.makers import Pictures
        from sae_pipeline.analysis.labels.pictures import FAMILIES

        memmap = build.parent(str(self._pictures))
        default = label_config.DEFAULT_CLIP
        towers = Pretrained(default, None, f"{self.where}.clip", default)
        identity = default
        own = self._project.activations[memmap.manifest.key.split("/")[1]]
        if self.config.clip:
            towers = self._pretrained("clip", manifest)
            identity = manifest.inputs["clip"]
        elif isinstance(own, HarvestedSet) and own.is_pretrained:
            known = MemmapDetails.of(memmap).source["identity"]
            model = Pretrained.of(own.model, known, self._project.path(own.model), f"{self.where}.clip")
            if (model.read_json("config.json") or {}).get("model_type") in FAMILIES:
                towers = model
                identity = known
        mean = Activations(memmap, "train").stats.mean.numpy()
        mean = mean if self._project.saes[self.name].family == "SAE" else mean[:0]  # its decoder is of other rows
        return Pictures(towers, identity, self._words(), mean, MemmapDetails.of(memmap).source["dataset"])


def _placed(count: int) -> str:
    if not count:
        return "You have written no labels"
    return f"All {count:,} of your labels are on a feature"


def _all_placed(manifest: Manifest) -> Verdict:
    details = LabelDetails.of(manifest)
    if details.unplaced:
        return False, f"{details.unplaced:,} of people's own labels have no feature. The report lists them"
    return True, _placed(details.by_people)
