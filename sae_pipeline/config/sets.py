"""The kinds of set in the `activations` section, and how an entry tells its kind."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Tag

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.fields import (
    refuse_unknown_keys,
)
from sae_pipeline.config.imported_sets import ArraySet, ShardSet

ActivationSet = HarvestedSet | ShardSet | ArraySet
_TELLING_KEYS = ("model", "shards", "arrays")
"""A set has one of these, and that tells its kind."""


def _telling_key(data: Any) -> str:
    return next((key for key in _TELLING_KEYS if key in data), "model")


def _one_telling_key(data: Any) -> Any:
    given = [key for key in _TELLING_KEYS if key in data]
    if len(given) > 1:
        raise ValueError(f"give only one of `{'` and `'.join(given)}`")
    return data if given else refuse_unknown_keys(data, [*HarvestedSet.model_fields, *_TELLING_KEYS])


TaggedSet = Annotated[
    Annotated[HarvestedSet, Tag("model")] | Annotated[ShardSet, Tag("shards")] | Annotated[ArraySet, Tag("arrays")],
    Discriminator(_telling_key),
    BeforeValidator(_one_telling_key),
]
