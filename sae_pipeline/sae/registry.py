"""Architectures by name."""

from pathlib import Path

from sae_pipeline import user_code
from sae_pipeline.errors import ConfigError
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.batchtopk import BatchTopK
from sae_pipeline.sae.gated import Gated
from sae_pipeline.sae.jumprelu import JumpReLU
from sae_pipeline.sae.matryoshka import Matryoshka
from sae_pipeline.sae.nested_topk import NestedTopK
from sae_pipeline.sae.relu import ReLU
from sae_pipeline.sae.topk import TopK

BUILT_IN: dict[str, type[Sae]] = {
    "topk": TopK,
    "batchtopk": BatchTopK,
    "matryoshka": Matryoshka,
    "nested_topk": NestedTopK,
    "jumprelu": JumpReLU,
    "relu": ReLU,
    "gated": Gated,
}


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
