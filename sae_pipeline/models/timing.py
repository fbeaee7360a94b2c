"""How fast a model runs here."""

import dataclasses
import functools
import time
from collections.abc import Callable
from logging import Logger
from typing import Any

import numpy as np
import torch

from sae_pipeline.models.adapter import Items, ModelSpec
from sae_pipeline.models.hooks import capture, run_checked
from sae_pipeline.models.loading import fits_in_float32, load_adapter, with_model_needs
from sae_pipeline.models.precision import choose_precision


def seconds_each(work: Callable[[], object], device: str, most_seconds: float = 3) -> float:
    """The median after a warm-up."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < most_seconds and len(times) < 50):
        start = time.perf_counter()
        work()
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


@torch.no_grad()
def time_model(spec: ModelSpec, device: str, length: int, log: Logger) -> dict[str, Any]:
    """On made-up items, of that many tokens where they have any."""
    modality = spec.modality
    config = spec.config
    text = modality.made_up_text_facts(length)
    spec = with_model_needs(dataclasses.replace(spec, text=text, leased=(device,)))

    def batch(count: int) -> Items:
        return Items.of(spec, [modality.made_up_item(spec)] * count, list(range(count)))

    precision: str = config.precision
    if precision == "auto":
        load_in = functools.partial(load_adapter, spec, device)
        precision = choose_precision(load_in, spec.config.sites, batch(2), log, has_room=fits_in_float32(spec, device))
    start = time.perf_counter()
    adapter = load_adapter(spec, device, precision)
    load = time.perf_counter() - start
    many = batch(config.batch_size or modality.batch_size(spec, device.startswith("cuda")))
    one = batch(2)
    item = seconds_each(lambda: capture(adapter, spec.config.sites, many), device) / len(many)
    whole = seconds_each(lambda: run_checked(adapter, one), device, 1) / len(one)
    return {"precision": precision, "load": load, "item": item, "whole": whole}
