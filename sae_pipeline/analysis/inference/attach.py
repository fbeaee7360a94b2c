"""Finding the site to attach an SAE to."""

import dataclasses
import warnings

import torch
from torch import nn

from sae_pipeline.analysis.inference.attached import Attached
from sae_pipeline.analysis.inference.stated import stated_provenance
from sae_pipeline.config.activations import Signal, Site
from sae_pipeline.config.loading import parse_section
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import ConfigError, suggest
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.provenance import inputs_of, target_of


def attach(
    sae: Sae,
    model: nn.Module | None = None,
    source: str | None = None,
    dtype: torch.dtype | None = None,
    *,
    module: str | None = None,
    signal: Signal = "output",
    target: str | None = None,
) -> Attached:
    """Does the work of `Sae.attach`."""
    if sae.wiring.is_cross_layer:
        raise ConfigError(
            "A cross-layer transcoder reads and writes every layer, so it cannot be attached to one site. "
            "Use `trace`, or call `encode` on the MLPs' inputs, stacked as [..., layers, width]."
        )
    if len(sae.wiring.read_sites) > 1:
        raise ConfigError(
            "A crosscoder reads several sites at once, so it cannot be attached to one. "
            "Call `encode` on their rows, stacked as [..., sources, width]."
        )
    if target and sae.wiring.reconstructs:
        raise ConfigError("This is no transcoder, so it has no `target`. Remove that.")
    if module and not target and not sae.wiring.reconstructs:
        signal = "input"
        target = module
    read_site = parse_section(Site, {"module": module, "signal": signal}, "attach") if module else None
    target_site = Site(module=target) if target else None
    return _attach_at(sae, model, source, dtype, read_site, target_site)


def _attach_at(
    sae: Sae,
    model: nn.Module | None,
    source: str | None,
    dtype: torch.dtype | None,
    site: Site | None,
    target: Site | None,
) -> Attached:
    """Where `site` or `target` is None, it is the one that the SAE was trained on."""
    if model is not None and not isinstance(model, nn.Module):
        raise ConfigError(
            f"attach() takes a loaded nn.Module, not {type(model).__name__}. Load the model, or pass none."
        )
    sources = inputs_of(sae.metadata)
    if sources:
        if source is None and len(sources) == 1:
            (source,) = sources
        if source not in sources:
            raise ConfigError(f"Name the site to attach to with `source`. {suggest(source or '', sources)}")
        provenance = dataclasses.replace(sources[source], site=site or sources[source].site)
        if not target and (own := target_of(sae.metadata, source)):
            target = own.site
    else:
        provenance, stated = stated_provenance(Foreign.of(sae.metadata), sae.width, model, site)
        target = target or stated
    if not target and not sae.wiring.reconstructs:
        raise ConfigError(
            "This transcoder names no target in the model that it reads. Name the module that it stands in for, as in "
            "`attach(module='model.layers.12.mlp')`."
        )
    attached = Attached(sae, provenance, model, dtype, target)
    if attached.is_edited_by_another:
        warnings.warn(
            f"An SAE that was attached to {(target or provenance.site).module} before still edits it. "
            "If you no longer have it, call `detach(everything=True)` on this one, and attach again.",
            stacklevel=4,
        )
    return attached.__enter__()
