"""What SAELens needs in order to load an SAE's model and find its site."""

from pathlib import Path
from typing import Any

from sae_pipeline.models.adapter import find_module
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hook_of
from sae_pipeline.models.provenance import inputs_of, target_of


def site_names(metadata: dict[str, Any], root: Path) -> dict[str, str]:
    """The first source's `hook` in TransformerLens, or else its `module` in full. It reads the model's config.

    A transcoder has a `target_hook` too, or else no names: SAELens would put its prediction in place of its input.
    """
    name, first = next(iter(inputs_of(metadata).items()), ("", None))
    if first is None or not first.layout.class_is_last or first.site.module.startswith("text_model."):  # CLIP's
        return {}
    pretrained = first.spec(root).pretrained
    model_type = (pretrained.read_json("config.json") or {}).get("model_type", "")
    hook = hook_of(first.site, model_type)
    if "paired" in metadata and len(metadata["paired"][name]) > 2:
        return {}
    if "paired" in metadata:
        target = target_of(metadata, name)
        target_hook = target and hook_of(target.site, model_type)
        if hook and target_hook:
            return {"hook": hook, "target_hook": target_hook}
        return {}
    if hook:
        return {"hook": hook}
    from sae_pipeline.models.families import language_model_class, transformers_config
    from sae_pipeline.models.weightless import from_config

    if first.site.signal != "output":
        return {}
    config = transformers_config(pretrained)
    loader = language_model_class(config)
    if not loader:
        return {}
    model = from_config(loader, config)
    module = find_module(model, first.site.module, model.base_model_prefix, first.model)
    return {"module": next(name for name, each in model.named_modules() if each is module)}


def saelens_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    foreign = Foreign.of(metadata)
    first = next(iter(inputs_of(metadata).values()), None)
    options: dict[str, Any] = {"center_writing_weights": True} if foreign and foreign.center_writing_weights else {}
    if first:
        site = first.site
        names = metadata.get("site_names", {})
        found: dict[str, Any] = {"model_name": first.model}
        found["hook_name"] = site.module if site.signal == "output" else f"{site.module}:{site.signal}"
        revision = first.identity.rpartition("@")[2] * ("@" in first.identity)
        if revision:
            options["revision"] = revision
        if first.text:
            found |= {"context_size": first.text["context"], "prepend_bos": bool(first.text["prefix"])}
            found["exclude_special_tokens"] = "special" not in first.policy.get("keep", ())
    elif foreign:
        names = {"hook": foreign.hook, "module": foreign.module if foreign.signal == "output" else None}
        names["target_hook"] = foreign.target_hook
        found = {"model_name": foreign.model, "context_size": foreign.context, "prepend_bos": foreign.prepend_bos}
    else:
        return {}
    if names.get("hook"):
        found |= {"hook_name": names["hook"], "model_class_name": "TransformerBridge"}
        found |= {"hook_name_out": names["target_hook"]} if names.get("target_hook") else {}
    elif names.get("module"):
        found |= {"hook_name": names["module"], "model_class_name": "AutoModelForCausalLM"}
    return found | {"model_from_pretrained_kwargs": options}
