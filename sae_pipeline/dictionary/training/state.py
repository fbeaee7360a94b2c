"""The tensors that a resumed training needs."""

from dataclasses import dataclass, field

from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.training.optimizer import Optimizer


@dataclass
class State:
    """They are the live ones, so loading into them restores the training."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    latent_axes: dict[str, int] = field(default_factory=dict)
    """Of those tensors that differ between the parts of a split dictionary."""

    def add(self, tensors: dict[str, Tensor], prefix: str = "", latent_axis: int | None = None) -> None:
        for name, tensor in tensors.items():
            self.tensors[prefix + name] = tensor
            if latent_axis is not None:
                self.latent_axes[prefix + name] = latent_axis

    def add_weights(self, sae: Sae, optimizer: Optimizer, prefix: str = "") -> None:
        weights = sae.state_dict()
        for name, weight in weights.items():
            self.add({f"sae.{name}": weight}, prefix, sae.latent_axes.get(name))
        for moment_name, moment in optimizer.moments().items():
            name = moment_name.partition(".")[2]
            axis = sae.latent_axes.get(name)
            is_one_row = weights[name].ndim == 1  # as the optimizer holds a vector
            self.add({moment_name: moment}, prefix, 1 if is_one_row and axis is not None else axis)
