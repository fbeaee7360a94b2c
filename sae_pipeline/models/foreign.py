"""What another library's checkpoint says about the rows that it was trained on."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from sae_pipeline.config.activations import Site
from sae_pipeline.models import hook_names


@dataclass(frozen=True)
class Foreign:
    library: str
    model: str | None = None
    hook: str | None = None
    """In TransformerLens's names."""
    module: str | None = None
    signal: Literal["output", "input"] = "output"
    context: int | None = None
    prepend_bos: bool | None = None
    l0: float | None = None
    center_writing_weights: bool = False
    """Each of its rows had its own mean subtracted."""
    target_hook: str | None = None
    target_module: str | None = None
    """These two are a transcoder's."""
    constant_norm_rescale: bool = False
    """Each of its rows was scaled so that its norm is the root of the width."""

    @classmethod
    def of(cls, metadata: dict[str, Any]) -> Self | None:
        if "foreign" not in metadata:
            return None
        return cls(**metadata["foreign"])

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def site(self, model_type: str) -> Site | None:
        if self.hook and (found := hook_names.site_of(self.hook, model_type)):
            return found
        if not self.module:
            return None
        return Site(module=self.module, signal=self.signal)

    def target(self, model_type: str) -> Site | None:
        return Foreign(self.library, hook=self.target_hook, module=self.target_module).site(model_type)
