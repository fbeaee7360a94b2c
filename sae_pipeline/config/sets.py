"""The kinds of set in the `activations` section, and how an entry tells its kind."""

from typing import Any, NamedTuple

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.fields import refuse_unknown_keys
from sae_pipeline.config.imported_sets import ArraySet, ShardSet
from sae_pipeline.config.set_section import SetSection


class SourceKind(NamedTuple):
    section: type[SetSection]
    module: str
    """It has the functions `shard_nodes` and `memmap_nodes`, which give a set's assets."""


SOURCE_KINDS = {
    "model": SourceKind(HarvestedSet, "sae_pipeline.stages.sources.harvested"),
    "shards": SourceKind(ShardSet, "sae_pipeline.stages.sources.tars"),
    "arrays": SourceKind(ArraySet, "sae_pipeline.stages.sources.arrays"),
}
"""By the key that only a set of that kind has."""
ActivationSet = HarvestedSet | ShardSet | ArraySet


def section_for(entry: dict[str, Any]) -> type[SetSection]:
    """Raises `ValueError` for an entry whose keys fit no one kind."""
    given = [key for key in SOURCE_KINDS if key in entry]
    if len(given) > 1:
        raise ValueError(f"give only one of `{'` and `'.join(given)}`")
    if not given:
        refuse_unknown_keys(entry, [*HarvestedSet.model_fields, *SOURCE_KINDS])
        return HarvestedSet  # which then says what is missing
    return SOURCE_KINDS[given[0]].section


def source_module(config: SetSection) -> str:
    return next(kind.module for kind in SOURCE_KINDS.values() if isinstance(config, kind.section))
