"""Architectures by name."""

import pkgutil
from pathlib import Path

from sae_pipeline.config import user_code
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.errors import ConfigError

BUILT_IN: dict[str, type[Sae]] = {name: pkgutil.resolve_name(each.class_path) for name, each in ARCHITECTURES.items()}


def architecture_class(name: str, project_root: Path) -> type[Sae]:
    found = BUILT_IN.get(name) or user_code.import_object(name, project_root)
    if not (isinstance(found, type) and issubclass(found, Sae)) or found.activate is Sae.activate:
        raise ConfigError(f"The architecture {name} must be a subclass of sae_pipeline.Sae that defines activate(pre).")
    for method in ("encode", "decode", "forward"):
        if getattr(found, method) is not getattr(Sae, method):
            raise ConfigError(f"{name} overrides {method}, which training does not call. Move that into activate(pre).")
    base = next((each for each in found.__mro__ if each in BUILT_IN.values()), None)
    changed = {
        part for part in ("activate", "sparse_codes", "loss") if base and getattr(found, part) != getattr(base, part)
    }
    if base and changed == {"activate"}:
        raise ConfigError(
            f"{name} overrides activate, which {base.__name__} does not train with. Subclass Sae instead."
        )
    return found
