"""AuxK (Gao et al., 2024): the top d/2 dead latents reconstruct the residual, which gives them a gradient."""

from torch import Tensor
from torch.nn import functional

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for


def aux_errors(sae: Sae, latents: Tensor, is_dead: Tensor, inputs: Tensor, residual: Tensor) -> Tensor:
    """[rows]. So many of the dead latents are active that dense products over just those beat sparse ones."""
    pre = functional.linear(inputs, ops.take_rows(sae.encoder, latents), sae.b_enc.gather(0, latents).to(inputs.dtype))
    pre = pre * is_dead  # the rest only pad the list to a fixed length
    most = max(sae.width // 2, 1)
    if len(latents) > most:
        pre = pre * (pre >= backend_for(pre.device).kth_largest(pre.detach(), most))
    left = (pre.relu() @ ops.take_rows(sae.W_dec, latents)).float() + residual
    return left.square().sum(1)
