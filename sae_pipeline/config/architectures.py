"""The built-in architectures, and the keys that each adds to the `saes` section.

An architecture is a file in `sae/` with a class `Settings`. That file imports torch, and loading a project must not,
so only that class and its imports from `_TORCH_FREE` are run here.
"""

import ast
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from sae_pipeline.config.fields import Holdout, NonNegative

_FOLDER = Path(__file__).parents[1] / "sae"
_TORCH_FREE = ("typing", "pydantic", "sae_pipeline.config.fields", __name__)


class ArchitectureSettings(BaseModel):
    """Every key defaults to None, which keeps it out of the fingerprints of the SAEs that do not set it."""

    model_config = ConfigDict(defer_build=True)

    if TYPE_CHECKING:  # validators see the whole section
        latents: int | None


class DropoutSettings(ArchitectureSettings):
    nested_dropout: Holdout | None = None
    """The share of training rows that only the commonest latents may reconstruct. 0 turns it off."""


class PenaltySettings(DropoutSettings):
    coefficient: NonNegative | None = None
    """A fixed sparsity penalty, in place of one that is adjusted until L0 is `k`."""


@cache
def built_in_settings() -> dict[str, type[ArchitectureSettings]]:
    """By the architecture's name, which is its file's."""
    found = {}
    for path in sorted(_FOLDER.glob("*.py")):
        if "\nclass Settings(" in (text := path.read_text(encoding="utf-8")):
            kept: list[ast.stmt] = [
                node
                for node in ast.parse(text).body
                if (isinstance(node, ast.ImportFrom) and node.module in _TORCH_FREE)
                or (isinstance(node, ast.ClassDef) and node.name == "Settings")
            ]
            names: dict[str, Any] = {"__name__": __name__}
            exec(compile(ast.Module(kept, []), path, "exec"), names)
            found[path.stem] = names["Settings"]
    return found
