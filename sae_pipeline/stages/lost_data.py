"""Stopping a build whose raw data has mostly gone, as after a failed sync or a copy to the wrong folder."""

from sae_pipeline.config.datasets import NEEDED_INPUT
from sae_pipeline.datasets.details import TokenCount
from sae_pipeline.engine.pipeline.stage import Node
from sae_pipeline.engine.store.manifest import Manifest
from sae_pipeline.errors import DataError

_LEAST_SHARE_LEFT = 0.5


def check_data_not_lost(node: Node, current: Manifest, new: Manifest) -> None:
    """A lower need of the sets that read it may shrink it. With no such input, all the data was read."""
    if new.inputs.get(NEEDED_INPUT) not in (None, current.inputs.get(NEEDED_INPUT)):
        return
    if TokenCount.of(current).tokenizer:
        noun = "tokens"
        before = TokenCount.of(current).tokens
        now = TokenCount.of(new).tokens
    else:
        noun = "items" if node.stage.name == "datasets" else "rows"
        before = sum(current.counts.values())
        now = sum(new.counts.values())
    if now < _LEAST_SHARE_LEFT * before:
        raise DataError(
            f"{node.where} has lost most of its data: its files give {now:,} {noun}, and gave {before:,}. What was "
            f"built before is untouched. Restore the files, or go on with `sae-pipeline build --force --select "
            f"{node.key}`."
        )
