"""Signs that an SAE from elsewhere was trained on other rows than it is given."""

from dataclasses import replace
from typing import Any

from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.models import hook_names
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.provenance import inputs_of

_HOPELESS = 0.9
_L0_FACTOR = 1.5


def foreign_record(sae: Sae) -> Foreign:
    """Also for one of ours, from another project."""
    found = Foreign.of(sae.metadata)
    if found:
        return found
    first = next(iter(inputs_of(sae.metadata).values()), None)
    hook = sae.metadata.get("site_names", {}).get("hook")
    if first is None:
        return Foreign("sae-pipeline", l0=sae.k)
    model = first.model if "@" in first.identity else None
    module = first.site.module * (first.site.signal == "output")
    found = Foreign("sae-pipeline", model, hook, module or None, context=first.text.get("context"), l0=sae.k)
    return replace(found, target_hook=sae.metadata.get("site_names", {}).get("target_hook"))


def doubts(foreign: Foreign, sae: Sae, metrics: dict[str, Any]) -> list[str]:
    """`sae` has the sources that it is given, and `metrics` are on those."""
    found = []
    fvu = metrics["fvu_typical"]
    l0 = metrics["l0_typical"]
    place = " of ".join(filter(None, [foreign.hook or foreign.module, foreign.model]))
    fix = "Check the model and the site in `data`."
    if place:
        fix = f"It was trained on {place}. {fix}"
    first = next(iter(inputs_of(sae.metadata).values()), None)
    if first:
        if _is_elsewhere(foreign, first.site, sae.metadata.get("site_names", {}).get("hook")):
            found.append(f"Its rows here are the {first.site.signal} of {first.site.module}, which is another site.")
        if "@" in first.identity and foreign.model and _last_part(foreign.model) != _last_part(first.model):
            found.append(f"Its rows here are from {first.model}, which is another model.")
        target = sae.metadata.get("site_names", {}).get("target_hook")
        if foreign.target_hook and target and not hook_names.same_rows(foreign.target_hook, target):
            found.append(f"It predicts {foreign.target_hook}, and `target` is {target}.")
        longer = foreign.context and first.text.get("context", 0) > foreign.context
        no_bos = first.kind == "text" and foreign.prepend_bos not in (None, bool(first.text["prefix"]))
    else:
        longer = no_bos = False
    if not sae.wiring.reconstructs:  # PCA sees the target, so it is no fair rival
        if fvu > _HOPELESS:
            found.append(f"Its FVU is {metrics['fvu']:.3g}, where a linear map has {metrics['linear_fvu']:.3g}.")
    elif fvu > _HOPELESS or metrics["fvu"] > metrics["pca_fvu"]:
        found.append(
            f"Its FVU is {metrics['fvu']:.3g}, where PCA with as many components has {metrics['pca_fvu']:.3g}."
        )
    if foreign.l0 and not foreign.l0 / _L0_FACTOR <= l0 <= foreign.l0 * _L0_FACTOR:
        found.append(f"Its L0 is {l0:.3g} here, and it states {foreign.l0:g}.")
    elif not foreign.l0 and not 1 <= l0 <= sae.width:
        found.append(f"Its L0 is {l0:.3g}, on rows of width {sae.width}.")
    found = [f"This SAE may be for other rows. {' '.join(found)} {fix}"] if found else []
    if longer:
        found.append(
            f"It was trained on windows of {foreign.context} tokens, and may do worse on later ones. Lower `context`."
        )
    if no_bos:
        stated = f"`prepend_bos: {str(foreign.prepend_bos).lower()}`"
        found.append(f"It has {stated}, which the windows here do not follow. Set the same on the dataset.")
    return found


def _is_elsewhere(foreign: Foreign, site: Site, hook: str | None) -> bool:
    if foreign.hook:
        return hook is not None and not hook_names.same_rows(foreign.hook, hook)
    if foreign.module is None or site.signal != foreign.signal:  # one module's input may be another's output
        return False
    shorter, longer = sorted((f".{foreign.module}", f".{site.module}"), key=len)
    return not longer.endswith(shorter)


def _last_part(model: str) -> str:
    """A copy of a model may have another owner."""
    return model.rpartition("/")[2].lower()
