"""From raw text and image folders to trained sparse autoencoders.

Every name is imported on first use, so that loading the Dagster definitions needs no torch, and training no Dagster.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sae_pipeline.activations.shard_loader import ShardLoader
    from sae_pipeline.activations.storage.reader import open_activations
    from sae_pipeline.analysis.features.reader import open_features
    from sae_pipeline.analysis.inference.attached import Attached
    from sae_pipeline.api import build, load_definitions, load_sae, trace
    from sae_pipeline.datasets.loaders.images import ImageLoader, PixelHead, PixelStem
    from sae_pipeline.datasets.loaders.mixed import MixedLoader
    from sae_pipeline.datasets.loaders.text import TextLoader
    from sae_pipeline.datasets.reader import open_dataset
    from sae_pipeline.dictionary.base import Sae
    from sae_pipeline.errors import PipelineError

_HOMES = {
    "Attached": "analysis.inference.attached",
    "ImageLoader": "datasets.loaders.images",
    "MixedLoader": "datasets.loaders.mixed",
    "PipelineError": "errors",
    "PixelHead": "datasets.loaders.images",
    "PixelStem": "datasets.loaders.images",
    "Sae": "dictionary.base",
    "ShardLoader": "activations.shard_loader",
    "TextLoader": "datasets.loaders.text",
    "build": "api",
    "defs": "definitions",
    "load_definitions": "api",
    "load_sae": "api",
    "open_activations": "activations.storage.reader",
    "open_dataset": "datasets.reader",
    "open_features": "analysis.features.reader",
    "trace": "api",
}
__all__ = [
    "Attached",
    "ImageLoader",
    "MixedLoader",
    "PipelineError",
    "PixelHead",
    "PixelStem",
    "Sae",
    "ShardLoader",
    "TextLoader",
    "build",
    "load_definitions",
    "load_sae",
    "open_activations",
    "open_dataset",
    "open_features",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """Dagster gets every name listed here in its search for `defs`, so those that need torch are left out."""
    return [*globals(), *(name for name, home in _HOMES.items() if home in ("api", "definitions", "errors"))]
