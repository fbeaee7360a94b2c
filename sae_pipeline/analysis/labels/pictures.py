"""The embedded labels for pictures: words of a vocabulary, through a SigLIP or CLIP text tower."""

import io
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file, save
from torch.nn.functional import normalize

from sae_pipeline.analysis.labels import regions
from sae_pipeline.analysis.labels.samples import Evidence, Label, Sampled, Spots
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import digest_bytes
from sae_pipeline.errors import ConfigError

FAMILIES = ("clip", "siglip")
VERSION = "pictures 2"
_BATCH = 16
_TOP_PICTURES = 8
_MOST_WORDS = 3
_SAME_SPACE = 0.9
"""The cosine between the rows' mean and the pictures' embeddings', from which the site is the joint embedding."""


class Towers:
    """Embeds words and pictures. The last ones that it was asked for stay in `cache`, for the next SAE or version."""

    def __init__(self, pretrained: Pretrained, cache: Path, device: str, runtime: Runtime) -> None:
        self._pretrained = pretrained
        self._cache = cache
        self._device = device
        self._runtime = runtime

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoProcessor

        from sae_pipeline.models.linear import use_quick_linear

        source = self._pretrained
        local = {"trust_remote_code": False}
        self._runtime.log.info(f"Loading {source.name}, to name the features of pictures")
        model = source.load(AutoModel, dtype=torch.float32, use_kernels=False, **local)
        if not (hasattr(model, "get_text_features") and hasattr(model, "get_image_features")):
            raise ConfigError(
                f"{source.where}: {source.name} has no text and image towers. Name a SigLIP or CLIP model."
            )
        use_quick_linear(model.to(self._device).eval())
        return model, source.load(AutoProcessor, **local)

    def words(self, words: Sequence[str]) -> np.ndarray:
        def embed(batch: list[bytes]) -> Any:
            model, processor = self._loaded
            # SigLIP pools the last position, so it needs padding to its full length.
            padding = "max_length" if model.config.model_type.startswith("siglip") else "longest"
            texts = [f"a photo of {word.decode()}." for word in batch]
            longest = model.config.text_config.max_position_embeddings
            ids = processor.tokenizer(texts, padding=padding, truncation=True, max_length=longest, return_tensors="pt")
            return model.get_text_features(input_ids=ids["input_ids"].to(self._device)).pooler_output

        return self._embedded("words", [word.encode() for word in words], embed)

    def pictures(self, pictures: Sequence[bytes]) -> np.ndarray:
        """[pictures, 1 + regions, width]: each as a whole, and then its regions, if the model's family tells them."""

        def embed(batch: list[bytes]) -> Any:
            model, processor = self._loaded
            inputs = processor(
                images=[Image.open(io.BytesIO(each)).convert("RGB") for each in batch], return_tensors="pt"
            )
            options = {"interpolate_pos_encoding": True, "output_hidden_states": True}
            output = model.get_image_features(**inputs.to(self._device), **options)
            whole = output.pooler_output[:, None]
            if model.config.model_type not in FAMILIES:
                return whole.half()
            return torch.cat([whole, regions.embed_regions(model, output)], 1).half()

        return self._embedded("pictures", pictures, embed)

    @torch.no_grad()
    def _embedded(self, noun: str, contents: Sequence[bytes], embed: Callable[[list[bytes]], Any]) -> np.ndarray:
        path = self._cache / f"{noun}.v2.safetensors"
        keys = list(map(digest_bytes, contents))
        known = load_file(path) if path.exists() else {}
        missing = list({key: each for key, each in zip(keys, contents, strict=True) if key not in known}.items())
        progress = Progress(self._runtime.log, "Embedding", len(missing), noun)
        for start in range(0, len(missing), _BATCH):
            names, batch = zip(*missing[start : start + _BATCH], strict=True)
            known |= zip(names, embed(list(batch)).cpu().numpy(), strict=True)
            progress.advance(len(batch))
        if missing:
            durable.write_bytes(path, save({key: known[key] for key in keys}))
        return np.stack([known[key] for key in keys])


class PictureLabeller:
    """A feature of patches is named after the regions where it is strongest, and any other after whole pictures."""

    def __init__(
        self, towers: Towers, words: list[str], evidence: Evidence, decoder: np.ndarray, mean: np.ndarray
    ) -> None:
        """`mean` is that of the SAE's rows."""
        self._words = words
        self._grids = evidence.grids
        self._places = {context: place for place, context in enumerate(evidence.pictures)}
        self._vectors = _unit(towers.words(words))
        self._embedded = towers.pictures(list(evidence.pictures.values()))
        # Some words are near every picture, and others near every region.
        self._usual = np.mean([_unit(each) for each in self._embedded[:: -(-len(self._embedded) // 512)]], 0)
        self._usual[1:] = self._usual[1:].sum(0) / max(len(self._usual) - 1, 1)
        centre = self._embedded[:, 0].mean(0, dtype=np.float32)
        self.names_directions = len(centre) == len(mean) and float(_unit(centre) @ _unit(mean)) > _SAME_SPACE
        # A direction counts as much as the mean, whatever the scale of the decoder.
        self._directions = decoder
        self._mean = _unit(mean)

    def _parts(self, spots: Spots) -> np.ndarray:
        """For each, 0 for the whole picture, or else one more than its region's number."""
        parts = []
        for context, position in zip(spots.contexts.tolist(), spots.positions.tolist(), strict=True):
            grid, leading = self._grids[context]
            is_patch = grid > 1 and position >= leading and self._embedded.shape[1] > 1
            parts.append(1 + regions.region_at(position - leading, grid) if is_patch else 0)
        return np.array(parts, int)

    def _shown(self, contexts: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """[spots, width]: what each shows beyond the usual."""
        places = np.array([self._places[each] for each in contexts.tolist()], int)
        return np.asarray(_unit(self._embedded[places, parts]) - self._usual[parts])

    def label(self, sampled: Sampled) -> Label:
        if self.names_directions:  # as MSAE (Zaigrajew et al., 2025) names concepts
            scores = self._vectors @ (_unit(self._directions[sampled.feature]) + self._mean)
        else:
            seen = sampled.written_from
            top = seen.only(np.argsort(-seen.activations)[:_TOP_PICTURES])
            scores = self._vectors @ (top.activations**2 @ self._shown(top.contexts, self._parts(top)))
        best = np.argsort(-scores, kind="stable")[:_MOST_WORDS]
        best = best[scores[best] - np.median(scores) >= 0.8 * (scores[best[0]] - np.median(scores))]

        trials = sampled.trials
        parts = self._parts(trials)
        fires = trials.activations > 0
        if fires.any():  # the near misses are the same regions, in pictures where it does not fire
            parts[~fires] = np.resize(parts[fires], int((~fires).sum()))
        fits = self._shown(trials.contexts, parts) @ self._vectors[best].mean(0)
        return Label.judged(", ".join(self._words[each] for each in best), fits, trials)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return normalize(torch.tensor(vectors, dtype=torch.float32), dim=-1).numpy()
