"""Choices for an SAE that has one row for each document: its model, its site and its sizes."""

import itertools
import math
import re
from typing import Any

from sae_pipeline.analysis.features.words import FUNCTION_WORDS
from sae_pipeline.cli.quickstart.data import GivenData
from sae_pipeline.config import labels
from sae_pipeline.models.listing import Hookable

_FOR_OTHER_LANGUAGES = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_BY_KIND = {"chat": "HuggingFaceTB/SmolLM2-135M-Instruct", "images": "facebook/dinov2-small"}
_LEAST_ENGLISH_SHARE = 0.15
"""Of function words. English prose has about 45%, and headlines 20%."""
_DOCUMENTS_READ = 1000
_MOST_COUNTED = 262_144


def default_model(data: GivenData) -> str:
    if data.config.kind in _BY_KIND:
        return _BY_KIND[data.config.kind]
    texts = (entry.text[:2000] for _, entry in itertools.islice(data.entries(), _DOCUMENTS_READ))
    words = [word for text in texts for word in re.findall(r"[^\W\d]+", text.lower())]
    is_english = sum(word in FUNCTION_WORDS for word in words) >= _LEAST_ENGLISH_SHARE * len(words)
    return labels.DEFAULT_EMBEDDER if is_english else _FOR_OTHER_LANGUAGES


def last_states(listed: list[Hookable], last_block: str) -> str:
    """The module that gives the last hidden states: the norm after the blocks, if there is one."""
    at = [site.module for site in listed].index(last_block)
    later = (site for site in listed[at:] if not site.module.startswith(last_block))
    norms = (site.module for site in later if "Norm" in site.type and site.shape == listed[at].shape)
    return next(norms, last_block)


def sizes_for(data: GivenData) -> dict[str, Any]:
    """The keys of an SAE for that data.

    Matryoshka keeps broad features, which predict a column, beside narrow ones, which find a rare theme.
    A higher k predicts a little better, and a lower one finds more themes.
    """
    documents = sum(1 for _ in itertools.islice(data.entries(), _MOST_COUNTED))
    latents = 2 ** round(math.log2(4 * math.sqrt(max(documents, 64))))
    return {
        "architecture": "matryoshka",
        "latents": latents,
        "k": 6,
        "epochs": max(round(200_000 / max(documents, 1000)), 4),
        "batch_size": 256,
        "report_rows": 16_384,
        "rare_rows": 0,
    }
