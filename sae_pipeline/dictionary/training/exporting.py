"""From the SAE that is being trained to a whole one that takes raw rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae, new_sae
from sae_pipeline.dictionary.large_matrices import on_disk
from sae_pipeline.dictionary.latent_axes import reorder
from sae_pipeline.dictionary.training.initialization import calibrate
from sae_pipeline.dictionary.training.normalizer import Normalizer

_MATRICES = ("encoder", "W_dec")


@torch.no_grad()
def exported(
    sae: Sae, normalizer: Normalizer, rows: Tensor, scratch: Path | None, numbers: Tensor | None = None
) -> Sae | None:
    """A copy on the CPU, with its thresholds fitted on the raw `rows`, and its latents renumbered to `numbers`.

    Parts are joined in a mapped file in `scratch`. Only the first rank gets the result, and all must ask.
    Of a layer of a cross-layer transcoder, it has only what that writes to its own target.
    """
    with _thresholds_fitted(sae, normalizer.inputs(normalizer.normalized(rows), torch.float32)):
        tensors = sae.state_dict() | {"W_dec": sae.W_dec.data[:, : sae.wiring.target_width]}
        whole = _copied(sae, tensors, numbers) if sae.split.is_whole else _joined(sae, tensors, numbers, scratch)
    if whole is None:
        return None
    (normalizer if sae.split.is_whole else normalizer.on_host()).fold(whole)
    return whole.cpu().eval()


@contextmanager
def _thresholds_fitted(sae: Sae, inputs: Tensor) -> Iterator[None]:
    """Training goes on with its own thresholds afterwards."""
    before = {name: tensor.clone() for name, tensor in sae.state_dict().items() if name not in _MATRICES}
    try:
        if sae.config.coefficient is None:
            calibrate(sae, inputs)
        yield
    finally:
        sae.load_state_dict(before, strict=False)


def _copied(sae: Sae, tensors: dict[str, Tensor], numbers: Tensor | None) -> Sae:
    with torch.random.fork_rng(devices=[]):
        whole = new_sae(type(sae), sae.wiring, sae.config).to(sae.b_dec.device)
    whole.load_state_dict(tensors)
    if numbers is not None:
        reorder(whole, numbers.argsort())
    return whole


def _joined(sae: Sae, tensors: dict[str, Tensor], numbers: Tensor | None, scratch: Path | None) -> Sae | None:
    assert scratch is not None
    is_first = sae.split.ranks.number == 0
    whole = new_sae(type(sae), sae.wiring, sae.config, allocate=on_disk(scratch)) if is_first else None
    targets = whole.state_dict() if whole else {}
    for name, tensor in tensors.items():
        if sae.latent_axes[name] is not None:
            sae.split.send_to_first(tensor, targets.get(name), numbers)
        elif is_first:
            targets[name].copy_(tensor)
    return whole
