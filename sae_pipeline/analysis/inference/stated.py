"""The model and site of an SAE that has no rows of ours: what its files state, or the user does."""

from pathlib import Path

from torch import nn

from sae_pipeline.config.activations import Site
from sae_pipeline.engine.hub.pretrained import Pretrained, Template, vocabulary_digest
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.families import language_model_class, longest_text, transformers_config
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.positions import Layout
from sae_pipeline.models.provenance import Provenance

_USUAL_CONTEXT = 128
_WHERE = "attach()"


def stated_provenance(
    foreign: Foreign | None, width: int, model: nn.Module | None, site: Site | None
) -> tuple[Provenance, Site | None]:
    """With a transcoder's target. For a text model of transformers. The tokenizer is found by the model's name."""
    name = getattr(model, "name_or_path", None) or (foreign and foreign.model)
    if not name or not (foreign or site):
        raise ConfigError(
            "This SAE records no model. Pass one that `from_pretrained` has loaded"
            f"{'' if site or (foreign and (foreign.hook or foreign.module)) else ', and name its site with `module`'}."
        )
    is_folder = Path(name).is_dir()
    name = str(Path(name).absolute()) if is_folder else name
    identity = "" if is_folder else f"{name}@"
    pretrained = Pretrained.of(name, identity, Path(name), _WHERE)
    config = getattr(model, "config", None) or transformers_config(pretrained)
    site = site or (foreign.site(config.model_type) if foreign else None)
    if not site:
        stated = (
            f"No module of a {config.model_type} model is known for {foreign.hook}" if foreign and foreign.hook else ""
        )
        raise ConfigError(
            f"{stated or 'This SAE names no site'}. Name it, as in `attach(module='model.layers.12')`, with "
            f"`signal='input'` for what the module takes. `sae-pipeline sites {name}` lists them."
        )
    tokenizer = pretrained.tokenizer()
    template = Template.of(tokenizer, pretrained.start_token(tokenizer))
    has_bos = not foreign or foreign.prepend_bos is not False
    text = {"tokenizer": name, "tokenizer_identity": identity, "vocabulary": vocabulary_digest(tokenizer)}
    context = (foreign and foreign.context) or _USUAL_CONTEXT
    text["context"] = min(context, longest_text(config) or context)
    text |= {"vocabulary_size": len(tokenizer), "special_ids": template.special_ids, "pad_id": template.pad_id}
    provenance = Provenance(
        set=_WHERE,
        model=name,
        weights=None,
        identity=identity,
        precision="float32",
        site=site,
        policy={} if has_bos else {"keep": ["first"]},
        layout=Layout(width, None, class_is_last=language_model_class(config) is not None),
        dataset="given",
        items="",
        kind="text",
        text=text | {"prefix": template.prefix * has_bos, "unframed": not has_bos},
        resolution=None,
        resize=None,
    )
    return provenance, foreign.target(config.model_type) if foreign else None
