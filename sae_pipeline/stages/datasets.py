"""`datasets/<name>`: tokens, pictures or prompts in litdata chunks."""

import math
from collections.abc import Iterator
from itertools import chain

from sae_pipeline.config.datasets import (
    NEEDED_INPUT,
    RECORDS_INPUT,
    RECORDS_VERSION,
    RULES,
    RULES_INPUT,
    ChatDataset,
    TokenDataset,
)
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.project import Project
from sae_pipeline.datasets.details import DatasetDetails, TokenCount
from sae_pipeline.engine.files.details import FilesDetails
from sae_pipeline.engine.files.scan import Scanner
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.identities import Identities, loadable
from sae_pipeline.engine.pipeline.checks import NOT_EMPTY, Check, Verdict
from sae_pipeline.engine.pipeline.stage import Build, Estimate, Estimating, Node, Stage
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.stages.lost_data import check_data_not_lost


class Datasets(Stage):
    name = "datasets"
    order = 2
    icon = "litdata"

    def nodes(self, project: Project) -> Iterator[Node]:
        return (DatasetNode(name, project) for name in project.datasets)


STAGE = Datasets()


class DatasetNode(Node):
    less_disk = "set `max_tokens` or `max_items`"
    facts = ("files", "tokens", "duplicates", "bad_records", "empty_records", "cut")

    def __init__(self, name: str, project: Project) -> None:
        config = project.datasets[name]
        readers = project.readers(name)
        super().__init__(STAGE, name, config.settings(), [f"files/{name}"])
        self._config = config
        self.where = f"datasets.{name}"
        self.description = f"{config.HOLDS}, split into train and val."
        self._tokenizers: list[tuple[str, str | None]] = []
        """Those that would do, with their revisions."""
        self._most_needed: int | None = None
        if isinstance(config, TokenDataset):
            models = [(each.model, each.revision) for each in readers if each.is_pretrained]
            named = config.tokenizer_name()
            self._tokenizers = [named] if named else list(dict.fromkeys(models))
            needs = [each.tokens_needed(config.context) or 0 for each in readers]
            self._most_needed = max(needs) if needs and all(needs) and not config.cap else None
        self.input_names = next(iter(self._tokenizers), None)

    def _tokenizer(self, identities: Identities) -> tuple[str, str | None]:
        """Among several models' it keeps its first choice, so that adding a model rebuilds nothing."""
        if len(self._tokenizers) == 1:
            return self._tokenizers[0]
        current = identities.store.current(self.key)
        used = TokenCount.of(current).tokenizer if current else None
        fitting: Iterator[tuple[str, str | None]] = (named for named in self._tokenizers if named[0] == used)
        if isinstance(self._config, ChatDataset) and not identities.read_only:
            templated = (named for named in self._tokenizers if self._pretrained(identities, named).has_chat_template())
            fitting = chain(fitting, templated)
        return next(fitting, self._tokenizers[0])

    def _pretrained(self, identities: Identities, named: tuple[str, str | None]) -> Pretrained:
        where = f"{self.where}.tokenizer"
        folder = resolve_path(identities.root, named[0])
        return Pretrained.of(named[0], loadable(identities.tokenizer(*named, where), *named, folder), folder, where)

    def outside_inputs(self, identities: Identities) -> dict[str, str]:
        inputs = {RULES_INPUT: RULES, RECORDS_INPUT: RECORDS_VERSION}
        if self._most_needed:
            files = identities.store.current(self.parents[0])
            if files and FilesDetails.of(files).raw_bytes > self._most_needed:  # or else all of it costs no more
                inputs[NEEDED_INPUT] = str(self._most_needed)
        if self._tokenizers:
            named = self._tokenizer(identities)
            where = f"{self.where}.tokenizer"
            inputs["tokenizer"] = identities.tokenizer(*named, where)
            if isinstance(self._config, ChatDataset):
                inputs["chat template"] = identities.chat_template(*named, where)
        return inputs

    def check_replacement(self, current: Manifest, new: Manifest) -> None:
        check_data_not_lost(self, current, new)

    def checks(self) -> list[Check]:
        return [NOT_EMPTY, Check("all_files_read", "No file or record was skipped as unreadable.", _all_read, "warn")]

    def estimate(self, asked: Estimating) -> Estimate:
        config = self._config
        identities = asked.identities
        scan = identities.scans.get(self.parents[0])
        if scan is None:
            return Estimate()
        context = config.positions_per_item() or 0
        seconds = None
        items = config.estimate_items(scan.files, scan.size)
        tokens = items * context
        if asked.measures:
            from sae_pipeline.datasets.sampling import sample_corpus

            files = config.raw_files(identities.root, self.where)
            scanner = Scanner(identities.store, self.parents[0], files, read_only=True)
            tokenizer = self._pretrained(identities, self._tokenizer(identities)) if self._tokenizers else None
            items, tokens, seconds = sample_corpus(config, scanner, tokenizer)
        share = min((config.cap or self._most_needed or math.inf) / max(tokens or items, 1), 1)
        pixels = sum(3 * side**2 for side in config.image_sizes())
        size = share * (4 * tokens + items * (pixels + 50) if tokens or pixels else scan.size)
        return Estimate(
            round(share * items), round(size), tokens=round(share * tokens), seconds=seconds and share * seconds
        )

    def build(self, build: Build) -> None:
        from sae_pipeline.datasets.build import build_dataset

        identities = build.identities
        draft = build.draft(self.key)
        files = build.parent(self.parents[0])
        scanner = Scanner(draft.store, self.parents[0], self._config.raw_files(identities.root, self.where))
        tokenizer = self._pretrained(identities, self._tokenizer(identities)) if self._tokenizers else None
        needed = self._most_needed if NEEDED_INPUT in draft.manifest.inputs else None
        build_dataset(draft, self._config, scanner, files, tokenizer, needed, build.runtime)


def _all_read(manifest: Manifest) -> Verdict:
    names = "; ".join(f"{file['path']}: {file['reason']}" for file in manifest.skipped[:20])
    found = [f"{len(manifest.skipped):,} skipped: {names}"] if names else []
    details = DatasetDetails.of(manifest)
    if details.bad_records:
        found.append(f"Bad records: {details.bad_records:,}. The warnings name their files")
    if 2 * details.empty_records > details.records:
        found.append(f"{details.empty_records:,} of {details.records:,} records have no text. Check `text_field`")
    return not found, ". ".join(found) or "No file was skipped"
