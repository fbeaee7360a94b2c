"""From tensors in SAELens's layout to an SAE for raw rows."""

from dataclasses import dataclass, replace

from torch import Tensor

from sae_pipeline.config.saes import Conventions, Training
from sae_pipeline.dictionary.base import Sae, new_sae
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.foreign import Foreign

ARCHITECTURES = {opened: name for name, each in BUILT_IN.items() if (opened := vars(each).get("opens_saelens"))}
"""Ours, by SAELens's names."""


def load_saelens_tensors(sae: Sae, tensors: dict[str, Tensor]) -> set[str]:
    """Returns the names of those that it did not use."""
    form = sae.saelens_form()
    assert form is not None
    sae.load_saelens_form({name: tensors[name] for name in form[1]})
    shared = {"W_dec": tensors["W_dec"], "b_dec": tensors["b_dec"]}
    if sae.config.skip:
        shared["W_skip"] = tensors["W_skip"]
    sae.load_state_dict({"encoder": tensors["W_enc"].T, **shared}, strict=False)
    return tensors.keys() - {*form[1], *shared, "W_enc"}


@dataclass
class Weights:
    architecture: str
    tensors: dict[str, Tensor]
    foreign: Foreign
    subtracts_bias: bool = True
    """Whether `b_dec` is taken from the input."""
    standardize: bool = False
    lacks_scale: bool = False
    is_transcoder: bool = False
    layers: int = 1
    """Of a cross-layer transcoder, whose tensors have all the layers' latents."""

    def as_sae(self, given: Conventions, where: str) -> Sae:
        """Every convention is folded into the weights."""
        if self.is_transcoder and (given.norm_scaling_factor or given.center_writing_weights):
            key = "norm_scaling_factor" if given.norm_scaling_factor else "center_writing_weights"
            raise ConfigError(f"{where} is a transcoder, and `{key}` is only for an SAE. Remove it.")
        if self.foreign.constant_norm_rescale and given.norm_scaling_factor:
            raise ConfigError(f"{where} scales each row by itself, so it takes no `norm_scaling_factor`. Remove it.")
        if self.lacks_scale and given.norm_scaling_factor is None:
            raise ConfigError(
                f"{where} has `normalize_activations: expected_average_only_in`, so it needs a scale that it does not "
                "hold. Give `norm_scaling_factor`: the one that SAELens lists for its release, or else the root of the "
                "width over the rows' mean norm, or 1 if it is folded in already."
            )
        latents, width = self.tensors["W_dec"].shape
        name = ARCHITECTURES[self.architecture]
        latents //= self.layers
        k = min(max(round((self.foreign.l0 or 1) / self.layers), 1), latents)
        skip = (self.is_transcoder and "W_skip" in self.tensors) or None
        config = Training(architecture=name, latents=latents, k=k, standardize=self.standardize, skip=skip)
        if self.layers > 1:
            wiring = Wiring.cross_layer(self.layers, width // self.layers)
        elif self.is_transcoder:
            wiring = Wiring.transcoder(len(self.tensors["W_enc"]), width)
        else:
            wiring = Wiring.sae(width)
        sae = new_sae(BUILT_IN[name], wiring, config)
        unused = load_saelens_tensors(sae, self.tensors)
        if unused:
            raise DataError(
                f"{where} has the tensor `{min(unused)}`, which a plain {name} SAE has no place for. "
                "Fold it into the other weights, and save it again."
            )
        sae.requires_grad_(False)
        if not self.subtracts_bias and not self.is_transcoder:
            sae.b_enc.add_(sae.encoder @ sae.b_dec)
        if self.subtracts_bias and self.is_transcoder:  # ours take the input as it is
            sae.b_enc.sub_(sae.encoder @ sae.b_dec)
        scale = given.norm_scaling_factor
        if scale:
            sae.encoder.mul_(scale)
            sae.W_dec.div_(scale)
            sae.b_dec.div_(scale)
        foreign = self.foreign
        if given.center_writing_weights is not None:
            foreign = replace(foreign, center_writing_weights=given.center_writing_weights)
        if foreign.center_writing_weights:  # an encoder whose rows sum to zero does not see a row's mean
            means = sae.encoder.mean(1)
            sae.encoder.sub_(means[:, None])
            sae.b_enc.sub_(means * sae.b_dec.sum())
        sae.metadata = {"foreign": foreign.record()}
        return sae
