"""Giving each feature a generated label, from the maker that the project file asks for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow

from sae_pipeline.analysis.details import ChatRequests
from sae_pipeline.analysis.features.embedder import Embedder
from sae_pipeline.analysis.labels.chat import Answers, Chat, ChatLabeller
from sae_pipeline.analysis.labels.endpoint import Endpoint
from sae_pipeline.analysis.labels.generated import Generated, Row, at_once
from sae_pipeline.analysis.labels.local_chat import LocalChat
from sae_pipeline.analysis.labels.pictures import VERSION as PICTURE_VERSION
from sae_pipeline.analysis.labels.pictures import PictureLabeller, Towers
from sae_pipeline.analysis.labels.samples import Evidence
from sae_pipeline.analysis.labels.text import labeller as text_labels
from sae_pipeline.config.labels import Labels
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import ConfigError


@dataclass
class Pictures:
    """What naming pictures' features takes."""

    towers: Pretrained
    identity: str
    words: list[str]
    mean: np.ndarray
    """Of the SAE's rows."""
    source: str


@dataclass
class Makers:
    draft: Draft
    config: Labels
    where: str
    features: Artifact
    chat_model: Pretrained | None
    """One that runs here."""
    pictures: Pictures | None
    embedding: tuple[Pretrained, str] | None
    """The sentence embedder, and its identity."""
    device: str
    runtime: Runtime

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.features)

    @cached_property
    def embedder(self) -> Embedder | None:
        if self.embedding is None:
            return None
        pretrained, identity = self.embedding
        embedder = Embedder(
            pretrained, self.draft.store.cache(f"embeddings/{fingerprint(identity)}.parquet"), self.runtime
        )
        try:
            embedder.load()
        except ConfigError as error:
            if self.config.embedder:
                raise
            # A project that names no such model must still build without the network.
            self.draft.manifest.warnings.append(
                f"The labels name no themes yet, and search goes by words alone. {error} "
                f"To do without it for good, set `embedder: false` in {self.where}."
            )
            self.draft.manifest.mark_incomplete([pretrained.name])
            return None
        return embedder

    def fill(self, generated: Generated, table: pyarrow.Table, directions: np.ndarray, good: dict[int, Row]) -> None:
        """`good` has earlier labels that may be taken over, if the same maker would make them."""

        def lacking(features: list[int], maker: str) -> list[int]:
            left = [each for each in features if each not in generated.rows]
            generated.rows |= {each: good[each] for each in left if each in good and good[each]["maker"] == maker}
            return [each for each in left if each not in generated.rows]

        texts, pictures = self._by_kind(np.flatnonzero(table["count"].to_numpy()).tolist())
        if self.config.model:
            maker = chat_maker(self.config, self.draft.manifest.inputs)
            largest = table["max"].to_numpy()
            able = texts + pictures if self.config.url else texts
            chosen = sorted(sorted(able, key=lambda each: -largest[each])[: self.config.max_features])
            self._by_chat(generated, lacking(chosen, maker), maker)
            unanswered = sum(each not in generated.rows for each in chosen)
            ChatRequests(unanswered=unanswered).add_to(self.draft.manifest)
        maker = f"{text_labels.VERSION} {self.embedding[1] if self.embedding and self.embedder else ''}"
        wanted = lacking(texts, maker)
        if wanted:
            labeller = text_labels.TextLabeller(self._evidence.texts, self.embedder)
            progress = Progress(self.runtime.log, "Labelling", len(wanted), "features")
            for feature in progress.track(wanted):
                label = labeller.label(self._evidence.of(feature))
                if label:
                    generated.add(feature, label, "embedded", maker)
        if self.pictures:
            maker = fingerprint(PICTURE_VERSION, self.pictures.identity, self.pictures.words)
            wanted = lacking(pictures, maker)
            if wanted:
                self._by_towers(generated, wanted, maker, self.pictures, directions)

    def _by_kind(self, features: list[int]) -> tuple[list[int], list[int]]:
        """Those whose samples are text, and pictures. Imported rows are neither."""
        kinds = {feature: self._evidence.kind_of(feature) for feature in features}
        texts = [feature for feature in features if kinds[feature] == "text"]
        return texts, [feature for feature in features if kinds[feature] == "pictures"]

    def _by_chat(self, generated: Generated, wanted: list[int], maker: str) -> None:
        if not wanted:
            return
        config = self.config
        journal = self.draft.work / "answers.jsonl"
        if self.draft.starts_afresh:
            journal.unlink(missing_ok=True)
        self.runtime.log.info(f"Asking {config.model} at {config.url or self.device} about {len(wanted):,} features")
        chat: Chat = LocalChat(self.chat_model, self.device) if self.chat_model else Endpoint(config, self.where)
        labeller = ChatLabeller(chat, maker, self._evidence, Answers(journal))
        sampled = list(map(self._evidence.of, wanted))
        labels = list(at_once(labeller.label, sampled, 1 if self.chat_model else config.concurrency, self.runtime))
        for feature, label in zip(wanted, labels, strict=True):
            if label:
                generated.add(feature, label, str(config.model), maker)
        failed = labels.count(None)
        if failed:
            self.draft.manifest.warnings.append(
                f"{config.model} gave empty or malformed replies for {failed:,} of {len(wanted):,} features, which "
                "have embedded labels instead. They are asked about again whenever the labels are rebuilt."
                + (f" It refused some prompts: {chat.refusal}." if chat.refusal else "")
            )

    def _by_towers(
        self, generated: Generated, wanted: list[int], maker: str, pictures: Pictures, directions: np.ndarray
    ) -> None:
        cache = self.draft.store.cache(f"embeddings/{fingerprint(pictures.identity, pictures.source)}")
        towers = Towers(pictures.towers, cache, self.device, self.runtime)
        try:
            labeller = PictureLabeller(towers, pictures.words, self._evidence, directions, pictures.mean)
        except ConfigError as error:
            if self.config.clip:
                raise
            # A project that names no such model must still build without the network.
            self.draft.manifest.warnings.append(f"The features of pictures have no labels yet. {error}")
            self.draft.manifest.mark_incomplete([pictures.towers.name])
            return
        for feature in wanted:
            generated.add(feature, labeller.label(self._evidence.of(feature)), pictures.towers.name, maker)


def chat_maker(config: Labels, inputs: dict[str, str]) -> str:
    """A server may move without its model changing, so `url` is no part of it."""
    return f"chat {inputs.get('model', config.model)}"
