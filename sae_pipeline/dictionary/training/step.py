"""The training step. On a GPU, only the occasional step that lists the dead latents waits for the device."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Loss, Sae, new_sae
from sae_pipeline.dictionary.batch import Sparsity
from sae_pipeline.dictionary.latent_axes import reorder
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.training import running_means
from sae_pipeline.dictionary.training.batch_maker import BatchMaker
from sae_pipeline.dictionary.training.code_capacity import CodeCapacity
from sae_pipeline.dictionary.training.cuda_graph import CudaGraphStep
from sae_pipeline.dictionary.training.dead_latents import DeadLatents
from sae_pipeline.dictionary.training.first_weights import first_weights
from sae_pipeline.dictionary.training.frequency_order import FrequencyOrder, kept_prefixes
from sae_pipeline.dictionary.training.initialization import calibrate
from sae_pipeline.dictionary.training.optimizer import Optimizer
from sae_pipeline.dictionary.training.reborn import RebornLatents
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.row_scales import Scaled
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.training.sparsity import SparsityController
from sae_pipeline.dictionary.training.warm_start import WarmStart
from sae_pipeline.engine.hardware import has_native_bfloat16
from sae_pipeline.kernels.choice import backend_for, use_fastest_selection

_FEWEST_WEIGHTS_FOR_BFLOAT16 = 1 << 18
CALIBRATION_ROWS = 8192


def compute_dtype(config: Training, weights: int, device: str) -> torch.dtype:
    gains = has_native_bfloat16(device) and weights >= _FEWEST_WEIGHTS_FOR_BFLOAT16
    if config.precision == "bfloat16" or (config.precision == "auto" and gains):
        return torch.bfloat16
    return torch.float32


class Trainer:
    """Runs the parts of a step in order. Each part owns its state."""

    def __init__(
        self,
        architecture: type[Sae],
        config: Training,
        recipe: Recipe,
        sample: Sample,
        device: str = "cpu",
        ranks: Ranks = Ranks(),  # noqa: B008  (it is frozen)
        start: WarmStart | None = None,
    ) -> None:
        self.recipe = recipe
        self.steps_done = 0
        self.between_steps = True
        """Only then is its state fit to be saved."""
        self.positions: dict[str, Tensor] = {}
        """Where it stands in each streamed source."""
        self._ranks = ranks
        self._keeps_numbers = start is not None

        typical = sample.typical(config.standardize)
        sae, normalizer = first_weights(architecture, config, recipe, typical, start)
        self.sae = sae.to(device)
        self.config = sae.config
        self.latents = sae.latents
        for tensor in sae.state_dict().values():  # machines may round differently, and would never meet again
            ranks.from_first(tensor)
        self.dtype = compute_dtype(config, sae.encoder.numel(), device)
        self.batches = BatchMaker(sae, normalizer, typical, recipe.batch_size, self.dtype, ranks)
        self._calibration_rows = typical.rows[-CALIBRATION_ROWS:].to(device, copy=True)

        self._optimizer = Optimizer(sae, recipe, self.dtype, normalizer.deviation, ranks)
        reborn = start.reborn if start else torch.zeros(0, dtype=torch.int64)
        self.reborn = RebornLatents(sae, self._optimizer, reborn, recipe.reborn_rate, ranks)
        self._backend = backend_for(sae.b_dec.device)
        self.kernels = (use_fastest_selection(sae.encoder) if config.precision == "auto" else self._backend).name

        replays = self._can_replay()
        self._cuda_graph = CudaGraphStep() if replays else None
        self._controller = SparsityController(sae, device, start.coefficient if start else None)
        self._capacity = CodeCapacity(sae, recipe.batch_size, is_needed=replays and self._controller.active)
        self.dead = DeadLatents(sae, recipe, pads_list=replays)
        self._means = running_means.RunningMeans(device)
        self._order = self._frequency_order(device, start)
        prefixes = kept_prefixes(config.accumulate * recipe.batch_size, sae.latents, recipe.nested_dropout)
        self._prefixes = prefixes.view(config.accumulate, -1)[:, ranks.share(recipe.batch_size)].to(device)

    def _can_replay(self) -> bool:
        """A CUDA graph needs a steady number of non-zero codes. A fixed coefficient or a user's class may vary it."""
        is_steady = type(self.sae) in BUILT_IN.values() and self.sae.config.coefficient is None
        return is_steady and self._ranks.count == 1 and self._backend.name == "triton"

    def _frequency_order(self, device: str, start: WarmStart | None) -> FrequencyOrder | None:
        if not (self.recipe.nested_dropout or self.sae.is_ordered):
            return None
        order = FrequencyOrder(self.sae.latents, device)
        if start:
            order.start_at(start.usage.frequencies * self.recipe.batch_size, self._ranks)
        return order

    def step(self, batches: Iterable[Tensor]) -> None:
        """One update, from `accumulate` whole batches of raw rows."""
        self.between_steps = False
        if self.recipe.takes_stock_at(self.steps_done):
            self.dead.choose(self.steps_done)
            self._capacity.start_interval()
            if self._order:
                self._order.sort()

        k = min(round(self.sae.k * self.recipe.k_multiple(self.steps_done)), self.sae.latents)
        sparsity = Sparsity(self._controller.coefficient, k, self._capacity.size)
        self._optimizer.schedule(self.steps_done)
        has_fixed_sizes = self._capacity.size or not self._capacity.is_needed
        with self.reborn.boosted_lr():
            if self._cuda_graph and has_fixed_sizes:
                sizes = (len(self.dead.listed), self._capacity.size, k)
                self._cuda_graph.run(partial(self._update, sparsity), list(batches), sizes)
            else:
                self._update(sparsity, batches)
        self.dead.lift(self.steps_done, self.batches.normalizer.deviation)

        self.steps_done += 1
        self.between_steps = True

    def _update(self, sparsity: Sparsity, batches: Iterable[Tensor]) -> None:
        """The part of a step that a CUDA graph replays. It never waits for a GPU."""
        share = 1 / (self.sae.config.accumulate * self._ranks.count)
        measured = []
        for raw, prefixes in zip(batches, self._prefixes, strict=True):
            batch, scaled = self.batches.make(raw[self._ranks.share(len(raw))], sparsity)
            if self._order:
                batch.frequency_rank = self._order.rank
            if self.recipe.nested_dropout:
                batch.prefixes = prefixes

            loss = self.sae.loss(batch)
            is_plain = (prefixes == self.sae.latents) & scaled.is_typical  # neither dropout nor an outlier
            total = loss.total
            if len(self.dead.listed):
                total = total + self.dead.aux_loss(batch, loss.residual, is_plain)
            (total * share).backward()

            measured.append(self._measure(total, loss, scaled, is_plain))
            self._capacity.record(loss.codes)
        self._optimizer.step()
        self._record(self._ranks.sum(sum(measured[1:], measured[0]) * share))

    @torch.no_grad()
    def _measure(self, total: Tensor, loss: Loss, scaled: Scaled, is_plain: Tensor) -> Tensor:
        """The loss, FVU and L0, followed by how often each latent fired. One tensor takes one sum over devices."""
        pattern = loss.codes.pattern
        fires = loss.codes.values.abs() > scaled.floors[pattern.rows]
        fired = self._backend.latent_sums(pattern, fires.float())
        fvu = (loss.errors * is_plain) @ self.batches.fvu_weights / is_plain.float().mean().clamp(min=1e-6)
        l0 = fired.sum() / len(is_plain)
        return torch.cat([torch.stack([total, fvu, l0]), fired])

    def _record(self, measured: Tensor) -> None:
        metrics, fired = measured.split([len(running_means.NAMES), self.sae.latents])
        self._means.add(metrics)
        self._controller.update(l0=metrics[running_means.NAMES.index("l0")])
        self.dead.record(fired)
        if self._order:
            self._order.record(fired)

    def reborn_latents(self) -> list[int]:
        return list(self.reborn.numbers.tolist())

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call."""
        found = self._means.take()
        found["lr"] = self.recipe.rate(self.steps_done - 1)
        found["dead_fraction"] = float(self.dead.mask.float().mean())
        if self.sae.penalty_start is not None:
            found["coefficient"] = float(self._controller.coefficient)
        return found

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run needs, beside the number of steps done."""
        tensors = {f"sae.{name}": tensor for name, tensor in self.sae.state_dict().items()}
        tensors |= self._optimizer.moments()
        for part in (self._controller, self._means, self.dead, self._capacity, self._order):
            if part:
                tensors |= part.state()
        return tensors | self.positions

    def restore(self, state: dict[str, Tensor], steps_done: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps_done = steps_done
        self._optimizer.refresh()
        self.dead.update_list()
        self._capacity.update_size()

    @torch.no_grad()
    def export(self) -> Sae:
        """The SAE as it stands, on the CPU, for raw rows."""
        normalizer = self.batches.normalizer
        with torch.random.fork_rng(devices=[]):
            sae = new_sae(type(self.sae), self.sae.wiring, self.sae.config).to(self.sae.b_dec.device)
        sae.load_state_dict(self.sae.state_dict())
        if sae.config.coefficient is None:
            calibrate(sae, normalizer.inputs(normalizer.normalized(self._calibration_rows), torch.float32))
        if sae.is_ordered and self._order and not self._keeps_numbers:
            reorder(sae, self._order.rank.argsort())
        normalizer.fold(sae)
        return sae.cpu().eval()
