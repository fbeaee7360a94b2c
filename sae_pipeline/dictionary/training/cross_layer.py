"""Training a cross-layer transcoder.

Each layer is an ordinary BatchTopK transcoder whose decoder rows go on, through the targets of all later layers.
The layers select their codes apart, and share one error. So only the triangle of decoders is held and updated.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.architectures.batchtopk import BatchTopK
from sae_pipeline.dictionary.base import Sae, new_sae
from sae_pipeline.dictionary.batch import Sparsity
from sae_pipeline.dictionary.large_matrices import Allocate, on_disk
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.training import running_means
from sae_pipeline.dictionary.training.batch_maker import BatchMaker
from sae_pipeline.dictionary.training.dead_latents import DeadLatents
from sae_pipeline.dictionary.training.exporting import exported
from sae_pipeline.dictionary.training.first_weights import first_weights, take_from_first
from sae_pipeline.dictionary.training.optimizer import Optimizer
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.training.state import State
from sae_pipeline.dictionary.training.step import CALIBRATION_ROWS, Trainer, compute_dtype
from sae_pipeline.dictionary.training.warm_start import WarmStart
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for, use_fastest_selection


class _Layer:
    def __init__(
        self,
        number: int,
        config: Training,
        recipe: Recipe,
        sample: Sample,
        device: str,
        ranks: Ranks,
        previous: Sae | None,
        holders: Ranks,
    ) -> None:
        """It starts as a transcoder for its own layer alone: a new one, or else `previous`."""
        whole = sample.wiring
        self._columns = [whole.sites[number], whole.sites[whole.decoders[number].site]]
        typical = self._own_sample(sample).typical(standardized=False)
        start = WarmStart.from_other(previous, config, typical.wiring, typical.rows) if previous else None
        seeded = config.model_copy(update={"seed": config.seed + number})
        sae, normalizer = first_weights(BatchTopK, seeded, recipe, typical, start, holders)
        later_layers = len(whole.encoders) - 1 - number
        sae.W_dec = nn.Parameter(pad(sae.W_dec.data, (0, later_layers * sae.width)))
        self.sae = sae.to(device)
        take_from_first(sae, ranks)
        self.dtype = compute_dtype(config, sae.split.latents * sae.width, device)
        self.batches = BatchMaker(sae, normalizer, typical, recipe.batch_size, self.dtype, ranks)
        self.optimizer = Optimizer(sae, recipe, self.dtype, normalizer.deviation, ranks)
        self.dead = DeadLatents(sae, recipe, pads_list=False)
        self._calibration_rows = typical.rows[-CALIBRATION_ROWS:].to(device, copy=True)

    def own_rows(self, rows: Tensor) -> Tensor:
        """Its input and its target, side by side."""
        return torch.cat([rows[:, columns] for columns in self._columns], 1)

    def _own_sample(self, sample: Sample) -> Sample:
        stats = sample.stats
        mean, variance = (self.own_rows(values[None])[0].double().numpy() for values in (stats.mean, stats.variance))
        width = sample.wiring.widths[0]
        own_stats = Stats(mean, variance, len(sample.rows), stats.normalized)
        return replace(sample, rows=self.own_rows(sample.rows), stats=own_stats, wiring=Wiring.transcoder(width, width))

    @property
    def target_scale(self) -> Tensor:
        return self.batches.normalizer.scale[self.sae.wiring.targets]

    def alone(self, scratch: Path | None) -> Sae | None:
        """For raw rows, without what it writes to later layers."""
        return exported(self.sae, self.batches.normalizer, self._calibration_rows, scratch)


class CrossLayerTrainer:
    """It is used as a `Trainer` is."""

    def __init__(
        self,
        config: Training,
        recipe: Recipe,
        sample: Sample,
        device: str = "cpu",
        ranks: Ranks = ALONE,
        starts: Sequence[Sae] = (),
        holders: Ranks = ALONE,
    ) -> None:
        """`config` has the `latents` and the `k` of one layer. `starts` are transcoders for each layer, if any."""
        self.config = config
        self.recipe = recipe
        self.steps_done = 0
        self.between_steps = True
        self.positions: dict[str, Tensor] = {}
        self._wiring = sample.wiring
        self._ranks = ranks
        self._layers = [
            _Layer(number, config, recipe, sample, device, ranks, starts[number] if starts else None, holders)
            for number in range(len(sample.wiring.encoders))
        ]
        self.split = self._layers[0].sae.split
        """Of each layer."""
        self.latents = self.split.latents * len(self._layers)
        self.dtype = self._layers[0].dtype
        self._backend = backend_for(torch.device(device))
        self.kernels = self._backend.name
        for layer in self._layers if config.precision == "auto" else ():
            self.kernels = use_fastest_selection(layer.sae.encoder).name
        self._means = running_means.RunningMeans(device)
        self._no_penalty = torch.zeros((), device=device)

    def step(self, batches: Iterable[Tensor]) -> None:
        """One update, from `accumulate` whole batches of raw rows."""
        self.between_steps = False
        for layer in self._layers:
            if self.recipe.takes_stock_at(self.steps_done):
                layer.dead.choose(self.steps_done)
            layer.optimizer.schedule(self.steps_done)
        k = min(round(self.config.k * self.recipe.k_multiple(self.steps_done)), self.split.latents)
        share = 1 / (self.config.accumulate * self._ranks.count)
        measured = [self._add_gradients(raw[self._ranks.share(len(raw))], k, share) for raw in batches]
        summed = self._ranks.sum(sum(measured[1:], measured[0]) * share)
        metrics, fired = summed.tensor_split([len(running_means.NAMES)])
        self._means.add(metrics)
        for layer, own in zip(self._layers, fired.chunk(len(self._layers)), strict=True):
            layer.optimizer.step()
            layer.dead.record(own)
            layer.dead.lift(self.steps_done, layer.batches.normalizer.deviation)
        self.steps_done += 1
        self.between_steps = True

    def _add_gradients(self, raw: Tensor, k: int, share: float) -> Tensor:
        """Of the mean of the layers' FVUs. Returns the loss, FVU and L0, followed by how often each latent fired."""
        layers = self._layers
        made = [layer.batches.make(layer.own_rows(raw), Sparsity(self._no_penalty, k)) for layer in layers]
        codes = [layer.sae.sparse_codes(batch) for layer, (batch, _) in zip(layers, made, strict=True)]
        written = [ops.decode(own, layer.sae.W_dec) for layer, own in zip(layers, codes, strict=True)]
        offsets = [layer.sae.b_dec - batch.targets for layer, (batch, _) in zip(layers, made, strict=True)]

        with torch.no_grad():
            # What was written is not needed again, and filling its memory is faster than asking for more.
            blocks = [own.detach().view(len(raw), len(layers) - number, -1) for number, own in enumerate(written)]
            residuals = blocks[0]
            for number in range(1, len(layers)):
                residuals[:, number:] += blocks[number]
            self.split.ranks.sum(residuals)
            for number, offset in enumerate(offsets):
                residuals[:, number] += offset
            errors = torch.linalg.vector_norm(residuals, dim=2).square()
            weights = torch.stack([batch.weights for batch, _ in made], 1) / len(layers)
            loss = (errors * weights).sum()
            # The error's gradient is written out, since autograd would pad each layer's part to the full width.
            gradient = residuals * (2 * share * weights[..., None])
            by_writer = [gradient, *(blocks[at].copy_(gradient[:, at:]) for at in range(1, len(layers)))]
        outputs = [*written, *offsets]
        gradients = [*(each.flatten(1) for each in by_writer), *gradient.unbind(1)]
        for number, (layer, (batch, scaled)) in enumerate(zip(layers, made, strict=True)):
            if layer.dead.all_listed:
                reviving = layer.dead.aux_loss(batch, residuals[:, number:].flatten(1), scaled.is_typical) / len(layers)
                loss += reviving.detach()
                outputs.append(reviving)
                gradients.append(torch.full_like(reviving, share))
        torch.autograd.backward(outputs, gradients)

        with torch.no_grad():
            is_typical = torch.stack([scaled.is_typical for _, scaled in made], 1)
            plain_weights = torch.stack([layer.batches.fvu_weights for layer in layers], 1)
            fvus = (errors * is_typical * plain_weights).sum(0) / is_typical.float().mean(0).clamp(min=1e-6)
            fired = torch.cat(
                [
                    self._backend.latent_sums(own.pattern, (own.values > scaled.floors[own.pattern.rows]).float())
                    for own, (_, scaled) in zip(codes, made, strict=True)
                ]
            )
            l0 = self.split.total(fired.sum()) / len(raw)
            return torch.cat([torch.stack([loss, fvus.mean(), l0]), fired])

    def reborn_latents(self) -> list[int]:
        return []

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call."""
        dead = fmean(layer.dead.share_dead() for layer in self._layers)
        rate = self.recipe.rate(self.steps_done - 1)
        return self._means.take() | {"lr": rate, "dead_fraction": dead}

    def state(self) -> State:
        """What a resumed run needs, beside the number of steps done."""
        state = State(self._means.state() | self.positions)
        for number, layer in enumerate(self._layers):
            state.add_weights(layer.sae, layer.optimizer, f"layer{number}.")
            state.add(layer.dead.state(), f"layer{number}.", latent_axis=0)
        return state

    def resume_at(self, steps_done: int) -> None:
        """Once its state has been loaded."""
        self.steps_done = steps_done
        for layer in self._layers:
            layer.optimizer.refresh()
            layer.dead.update_list()

    @torch.no_grad()
    def export(self, scratch: Path | None = None) -> Sae | None:
        """The transcoder as it stands, on the CPU, for raw rows. Of a split one, only the first rank gets it."""
        if self.split.ranks.number:
            for layer in self._layers:
                layer.alone(scratch)
                self.split.send_to_first(layer.sae.W_dec.data, None)
            return None

        allocate: Allocate = on_disk(scratch) if scratch and not self.split.is_whole else torch.zeros
        with torch.random.fork_rng(devices=[]):
            whole = new_sae(BatchTopK, self._wiring, self.config, allocate=allocate)
        scales = torch.stack([layer.target_scale for layer in self._layers]).cpu()
        whole.source_scales.copy_(scales[:, 0])
        tensors = whole.state_dict()
        for number, (layer, block) in enumerate(zip(self._layers, whole.decoder_triangle(), strict=True)):
            alone = layer.alone(scratch)
            assert alone is not None
            for name, tensor in alone.state_dict().items():
                if name != "W_dec":
                    tensors[name].chunk(len(self._layers))[number].copy_(tensor)
            self.split.send_to_first(layer.sae.W_dec.data, block)
            block.div_(scales[number:].flatten())
        return whole.eval()


AnyTrainer = Trainer | CrossLayerTrainer
