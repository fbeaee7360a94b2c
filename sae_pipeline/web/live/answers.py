"""What the server answers to each question, as values for JSON."""

import base64
import binascii
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from sae_pipeline.analysis.features.words import content_words
from sae_pipeline.analysis.inference.attached import Attached
from sae_pipeline.datasets.decoder import BadFileError
from sae_pipeline.datasets.images.decoding import decode
from sae_pipeline.datasets.images.squares import square
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError, PipelineError
from sae_pipeline.models.provenance import Provenance
from sae_pipeline.web.live import guard, questions
from sae_pipeline.web.live.edition import Edition
from sae_pipeline.web.live.library import Library

_MOST_PER_POSITION = 64
_MEASURED_EFFECTS = 12
_DENSEST_FOUND_BY_FIRING = 0.02
_CLOSENESS_OF_FULL_FIRING = 0.6
Json = dict[str, Any]


class Answers:
    """About one edition. It is made anew for each request."""

    def __init__(self, library: Library, edition: Edition) -> None:
        self._library = library
        self._edition = edition

    def _source(self, of_pictures: bool) -> str | None:
        inputs = self._edition.inputs.items()
        return next((name for name, each in inputs if MODALITIES[each.kind].has_pictures == of_pictures), None)

    @contextmanager
    def _probe(self, of_pictures: bool = False) -> Iterator[Attached]:
        """The caller has the model to itself, and its edits end with the block."""
        source = self._source(of_pictures)
        if source is None:
            raise ConfigError(f"This SAE has no model that reads {'pictures' if of_pictures else 'text'}.")
        with self._library.model_lock, _for_one_use(self._library.probe(self._edition, source)) as probe:
            yield probe

    def names(self, _: questions.Question) -> Json:
        return {"names": self._edition.new_names(), "written": self._edition.written_labels()}

    def name(self, asked: questions.Naming) -> Json:
        self._edition.name(asked.feature, asked.label)
        return self.names(asked)

    def abilities(self, _: questions.Question) -> Json:
        """It loads the model."""
        takes_text = self._source(of_pictures=False) is not None
        takes_pictures = self._source(of_pictures=True) is not None
        found = {"text": takes_text, "picture": takes_pictures, "chat": False, "generate": False, "attribute": False}
        if takes_text or takes_pictures:
            with self._probe(of_pictures=not takes_text) as probe:
                found |= {"generate": probe.can_generate, "attribute": probe.can_attribute}
                found["chat"] = self._has_tokens() and bool(getattr(probe.tokenizer, "chat_template", None))
        used = filter(None, (self._source(of_pictures=False), self._source(of_pictures=True)))
        mixture = " and ".join(used) if len(self._edition.inputs) > 1 else None
        return found | {"mostBytes": guard.MOST_BYTES, "sourcesOfMixture": mixture}

    def _has_tokens(self) -> bool:
        source = self._source(of_pictures=False)
        return source is not None and MODALITIES[self._edition.inputs[source].kind].has_tokens

    def search(self, asked: questions.Search) -> Json:
        """A query of several words is also run through the model, and the features that fire on it count as close."""
        features = self._edition.features()
        also_close = np.zeros(len(features))
        if self._has_tokens() and len(asked.query.split()) > 1 and content_words(asked.query):
            try:
                also_close = self._closeness_by_firing(asked.query)
            except PipelineError as error:
                Runtime().log.warning(f"This search does not use the model. {error}")
        return {"order": list(features.matches(asked.query, also_close))}

    def _closeness_by_firing(self, query: str) -> np.ndarray:
        table = self._edition.features().table
        with self._probe() as probe:
            strongest = probe.codes(f" {query}")[0].amax(0).cpu().numpy()
        shares = (strongest / table["max"].to_numpy().clip(1e-9)).clip(0, 1)
        is_specific = table["density"].to_numpy() < _DENSEST_FOUND_BY_FIRING
        return np.asarray(_CLOSENESS_OF_FULL_FIRING * shares * is_specific)

    def _provenance(self, asked: questions.Input) -> Provenance:
        """Ask for the probe first, which checks that there is such a source."""
        return self._edition.inputs[str(self._source(asked.picture is not None))]

    def _given(self, asked: questions.Input, probe: Attached) -> Any:
        """The input as the probe takes it."""
        if asked.picture is not None:
            provenance = self._provenance(asked)
            pixels = square(_decoded(asked.picture), provenance.resolution or 0, provenance.resize or "")
            return Image.fromarray(pixels.transpose(1, 2, 0))
        given = [turn.model_dump() for turn in asked.chat] if asked.chat else asked.text or ""
        length = probe.token_ids(given).shape[1] if self._has_tokens() else 0
        if length > questions.MOST_TOKENS:
            raise ConfigError(f"The text has {length:,} tokens, and the limit is {questions.MOST_TOKENS}. Shorten it.")
        if probe.longest_input and length > probe.longest_input:
            raise ConfigError(f"The text has {length:,} tokens, and the model takes {probe.longest_input}. Shorten it.")
        return given

    def features(self, asked: questions.Input) -> Json:
        """Each position's features as [number, activation], the strongest first."""
        with self._probe(asked.picture is not None) as probe:
            given = self._given(asked, probe)
            codes, tokens = probe.codes_by_position(given)
        layout = self._provenance(asked).layout
        firings = _strongest(codes)
        return {
            "tokens": tokens,
            "grid": layout.grid if len(codes) > 1 else 0,
            "leading": layout.leading,
            "picture": _encoded(given) if isinstance(given, Image.Image) else None,
            "firings": firings,
            "features": self._described({number for own in firings for number, _ in own}),
        }

    def _described(self, numbers: set[int]) -> dict[int, Json]:
        table = self._edition.features().table.select(["feature", "label", "reliable", "tokens", "max"])
        return {row["feature"]: row for row in table.take(np.array(sorted(numbers), np.int64)).to_pylist()}

    def attribute(self, asked: questions.Attribute) -> Json:
        with self._probe(asked.picture is not None) as probe:
            effects = probe.attribute(self._given(asked, probe), asked.target or None, exact=_MEASURED_EFFECTS)
        measured = [each for each in effects.ranked if each.measured]
        rows = [[each.number, each.position, each.token, each.effect] for each in measured]
        described = self._described({each.number for each in measured})
        return effects.question._asdict() | {"effects": rows, "features": described}

    def steer(self, asked: questions.Steer) -> Json:
        with self._probe() as probe:
            if probe.can_choose_steering or isinstance(asked.wanted, str):
                steering = probe.steer(asked.wanted)
            else:
                steering = probe.steer(asked.wanted, self._edition.features()[asked.wanted].max)
        return {"amounts": list(steering.items()), "check": steering.check}

    def generate(self, asked: questions.Generate) -> Iterator[Json]:
        """A token of the plain and of the steered text in turn. Both have the same seed."""
        with self._probe() as probe:
            given = self._given(asked, probe)
            streams = {"plain": probe.stream(given, asked.new_tokens, asked.seed)}
            if asked.steering:
                probe.steer(list(asked.steering), list(asked.steering.values()))  # a wrong number is refused at once
                streams["steered"] = probe.stream(given, asked.new_tokens, asked.seed)
        return self._in_turns(probe, streams, asked.steering)

    def _in_turns(
        self, probe: Attached, streams: dict[str, Iterator[str]], steering: dict[int, float]
    ) -> Iterator[Json]:
        """The model is given back after each token, so that other tabs go on meanwhile."""
        while streams:
            for side, stream in list(streams.items()):
                with self._library.model_lock, _for_one_use(probe):
                    if side == "steered":
                        probe.steer(list(steering), list(steering.values()))
                    piece = next(stream, None)
                if piece is None:
                    del streams[side]
                else:
                    yield {side: piece}


@contextmanager
def _for_one_use(probe: Attached) -> Iterator[Attached]:
    """Outside this block a probe has neither hooks nor edits, so no request can affect another."""
    with probe:
        try:
            yield probe
        finally:
            probe.reset()


def _strongest(codes: Tensor) -> list[list[tuple[int, float]]]:
    largest = codes.topk(min(_MOST_PER_POSITION, codes.shape[1]))
    by_position = zip(largest.indices.tolist(), largest.values.tolist(), strict=True)
    return [
        [(number, float(f"{value:.4g}")) for number, value in zip(numbers, values, strict=True) if value > 0]
        for numbers, values in by_position
    ]


def _decoded(picture: str) -> Image.Image:
    try:
        return decode(io.BytesIO(base64.b64decode(picture)))
    except (BadFileError, binascii.Error) as error:
        raise ConfigError(f"That file cannot be read: {error}.") from None


def _encoded(picture: Image.Image) -> str:
    """Without loss, so that a link which holds it gives the same features."""
    stream = io.BytesIO()
    picture.save(stream, "webp", lossless=True, method=0)
    return base64.b64encode(stream.getvalue()).decode()
