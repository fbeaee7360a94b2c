"""The SAE and the normalizer that a training starts from."""

import torch

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Sae, new_sae
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.initialization import initialize, reserve_for_outliers
from sae_pipeline.dictionary.training.normalizer import Normalizer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.training.warm_start import WarmStart


def first_weights(
    architecture: type[Sae], config: Training, recipe: Recipe, typical: Sample, start: WarmStart | None, holders: Ranks
) -> tuple[Sae, Normalizer]:
    """Both are on the CPU. They are fitted to the `typical` rows, or else taken from `start`.

    With several `holders`, the SAE is this rank's part.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)  # for whatever a user's class draws
        sae = new_sae(architecture, typical.wiring, config.model_copy(update=recipe.recorded), holders)
    normalizer = Normalizer.fit(config, typical.stats, typical.rows, recipe.whiten, typical.wiring)

    if start is None:
        initialize(sae, normalizer, typical.rows)
        if typical.outliers is not None and typical.wiring.reconstructs:
            reserve_for_outliers(sae, normalizer, typical.outliers)
        return sae, normalizer

    normalizer = start.normalizer(normalizer)
    if start.sae.latents < sae.split.latents:
        initialize(sae, normalizer, typical.rows)
    start.load_into(sae, normalizer, typical.rows)
    return sae, normalizer


def take_from_first(sae: Sae, ranks: Ranks) -> None:
    """Gives all ranks the first's copy of what each holds. Machines may round differently, and never meet again."""
    for name, tensor in sae.state_dict().items():
        if sae.split.is_whole:
            ranks.from_first(tensor)
        elif sae.latent_axes[name] is None:
            sae.split.ranks.from_first(tensor)
