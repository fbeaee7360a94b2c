"""Resolving `precision: auto`."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.engine.hardware import has_native_bfloat16
from sae_pipeline.errors import ConfigError, DeviceMemoryError
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.positions import KeptRows, Layout

TOLERANCE = 0.02
_FEWEST_PARAMETERS = 5_000_000
"""Below this, overhead and casts outweigh the faster products."""


class SampledRows(NamedTuple):
    rows: Tensor
    """Only the positions that are kept: an outlier at position 0 would hide the error in all others."""
    largest: float
    """At any position. A model that has huge values at the first one has them now and then elsewhere."""


def choose_precision(
    load: Callable[[str], ModelAdapter], sites: Mapping[str, Site], items: Items, log: logging.Logger, *, has_room: bool
) -> str:
    """Speed is judged from the hardware and the model's size, not timed, so that one machine always chooses alike.

    `has_room` says whether the model's weights fit in float32.
    """
    try:
        adapter = load("float32") if has_room else None
    except DeviceMemoryError:
        adapter = None
    if adapter is None:
        log.info("Using bfloat16: the model does not fit in float32")
        return "bfloat16"
    size = adapter.parameter_count()
    if size < _FEWEST_PARAMETERS or not has_native_bfloat16(adapter.device):
        log.info("Using float32: bfloat16 is no faster for this model on this device")
        return "float32"
    exact = sample_rows(adapter, sites, items)
    del adapter
    try:
        rounded = sample_rows(load("bfloat16"), sites, items)
    except ConfigError:
        log.info("Using float32: the model does not run in bfloat16")
        return "float32"
    errors = {name: float((rounded[name].rows - exact[name].rows).norm() / exact[name].rows.norm()) for name in sites}
    precision = "bfloat16" if all(error <= TOLERANCE for error in errors.values()) else "float32"
    log.info(f"Using {precision}: bfloat16 moves {', '.join(f'{name} by {e:.1%}' for name, e in errors.items())}")
    return precision


def sample_rows(adapter: ModelAdapter, sites: Mapping[str, Site], items: Items) -> dict[str, SampledRows]:
    found = {}
    for name, signal in capture(adapter, sites, items).items():
        kept = KeptRows(adapter, Layout.of(adapter, name, signal, items), items)
        candidates = kept.candidates(signal).float().cpu()
        # With a policy that keeps few positions, a few items may give none.
        rows = kept.rows(signal).float().cpu() if len(kept.numbers) > 1 else candidates
        found[name] = SampledRows(rows, float(candidates.abs().max()))
    return found
