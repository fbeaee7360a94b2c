"""AuxK (Gao et al., 2024): the top d/2 dead latents reconstruct the residual, which gives them a gradient."""

from torch import Tensor
from torch.nn import functional

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for


def aux_errors(sae: Sae, latents: Tensor, is_dead: Tensor, all_listed: int, inputs: Tensor, residual: Tensor) -> Tensor:
    """[rows]. So many of the dead latents are active that dense products over just those beat sparse ones.

    `all_listed` is the length of `latents`, summed over the dictionary's parts.
    """
    pre = functional.linear(inputs, ops.take_rows(sae.encoder, latents), sae.b_enc.gather(0, latents).to(inputs.dtype))
    pre = pre * is_dead  # the rest only pad the list to a fixed length
    most = max(sae.width // 2, 1)
    if all_listed > most:
        kth_largest = backend_for(pre.device).kth_largest if sae.split.is_whole else sae.split.kth_largest
        pre = pre * (pre >= kth_largest(pre.detach(), most))
    left = sae.split.total((pre.relu() @ ops.take_rows(sae.W_dec, latents)).float()) + residual
    return left.square().sum(1)
