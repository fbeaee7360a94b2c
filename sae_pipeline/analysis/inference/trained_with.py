"""The model and tokenizer that an SAE was trained with, refused if they are gone or have changed."""

from pathlib import Path
from typing import Any

from torch import nn

from sae_pipeline.engine.hub.id_tokenizer import id_count
from sae_pipeline.engine.hub.pretrained import Pretrained, vocabulary_digest
from sae_pipeline.engine.identities import Identities
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import ModelAdapter, ModelSpec
from sae_pipeline.models.loading import load_adapter, load_to_measure, measuring


def own_model(spec: ModelSpec, device: str, asked: str | None, otherwise_in: str) -> ModelAdapter:
    """In the precision that was `asked` for. By default in float32, or `otherwise_in` where that does not fit."""
    otherwise = "pass the model to attach()"
    if spec.config.is_pretrained:
        _check_present(spec.pretrained, otherwise)
    on_hub = "@" in spec.identity
    identities = Identities.under(spec.root, spec.identity)
    if spec.identity and not on_hub and identities.model(spec.config, spec.where) != spec.identity:
        raise _changed(spec.config.model, otherwise)
    if asked:
        return measuring(load_adapter(spec, device, asked))
    return load_to_measure(spec, device, otherwise_in)


def own_tokenizer(spec: ModelSpec, given: nn.Module | None) -> Any:
    """That of the `given` model stands in for one that is gone."""
    if not spec.text:
        raise ConfigError("This SAE was not trained on text, so it has no tokenizer.")
    pretrained = spec.pretrained_tokenizer()
    otherwise = "set `attached.tokenizer`"
    if _is_gone(pretrained) and (name := getattr(given, "name_or_path", None)):
        pretrained = Pretrained(name, None, "The model's tokenizer", name)
    else:
        _check_present(pretrained, otherwise)
    tokenizer = pretrained.tokenizer()
    if vocabulary_digest(tokenizer) != spec.text["vocabulary"]:
        raise _changed(f"the vocabulary of {pretrained.location}", otherwise)
    return tokenizer


def _is_gone(pretrained: Pretrained) -> bool:
    """A folder's path is absolute, and a hub model's name is not."""
    is_folder = Path(pretrained.location).is_absolute() and not id_count(pretrained.name)
    return is_folder and not Path(pretrained.location).is_dir()


def _check_present(pretrained: Pretrained, otherwise: str) -> None:
    if _is_gone(pretrained):
        raise ConfigError(
            f"This SAE was trained with {pretrained.location}, which is gone. Restore it, or {otherwise}."
        )


def _changed(name: str, otherwise: str) -> ConfigError:
    return ConfigError(f"This SAE was trained with {name}, which has changed since. Train it again, or {otherwise}.")
