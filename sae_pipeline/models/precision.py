"""Resolving `precision: auto`."""

import logging
from collections.abc import Callable, Mapping

from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.errors import ConfigError
from sae_pipeline.hardware import has_native_bfloat16
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.positions import Layout, select_rows
from sae_pipeline.models.subject import Items, Subject

TOLERANCE = 0.02
_SMALLEST_THAT_GAINS = 5_000_000
"""Parameters. Below this, overhead and casts outweigh the faster products."""


def choose_precision(
    load: Callable[[str], Subject], sites: Mapping[str, Site], items: Items, log: logging.Logger
) -> str:
    """Speed is judged from the hardware and the model's size, not timed, so that one machine always chooses alike."""
    subject = load("float32")
    size = sum(parameter.numel() for parameter in subject.module.parameters())
    if size < _SMALLEST_THAT_GAINS or not has_native_bfloat16(subject.device):
        log.info("Using float32: bfloat16 is no faster for this model on this device")
        return "float32"
    exact = _rows(subject, sites, items)
    del subject
    try:
        rounded = _rows(load("bfloat16"), sites, items)
    except ConfigError:
        log.info("Using float32: the model does not run in bfloat16")
        return "float32"
    errors = {name: float((rounded[name] - exact[name]).norm() / exact[name].norm()) for name in sites}
    precision = "bfloat16" if all(error <= TOLERANCE for error in errors.values()) else "float32"
    log.info(f"Using {precision}: bfloat16 moves {', '.join(f'{name} by {e:.1%}' for name, e in errors.items())}")
    return precision


def _rows(subject: Subject, sites: Mapping[str, Site], items: Items) -> dict[str, Tensor]:
    """Only the positions that are kept: an outlier at position 0 would hide the error in all others."""
    return {
        name: select_rows(subject, Layout.of(subject, name, signal, items), signal, items)[0].float().cpu()
        for name, signal in capture(subject, sites, items).items()
    }
