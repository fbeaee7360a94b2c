"""The training step. On a GPU, only the occasional step that lists the dead latents waits for the device."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Loss, Sae
from sae_pipeline.dictionary.batch import Sparsity
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.training import running_means
from sae_pipeline.dictionary.training.batch_maker import BatchMaker
from sae_pipeline.dictionary.training.code_capacity import CodeCapacity
from sae_pipeline.dictionary.training.cuda_graph import CudaGraphStep
from sae_pipeline.dictionary.training.dead_latents import DeadLatents
from sae_pipeline.dictionary.training.exporting import exported
from sae_pipeline.dictionary.training.first_weights import first_weights, take_from_first
from sae_pipeline.dictionary.training.frequency_order import FrequencyOrder, kept_prefixes
from sae_pipeline.dictionary.training.optimizer import Optimizer
from sae_pipeline.dictionary.training.reborn import RebornLatents
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.dictionary.training.row_scales import Scaled
from sae_pipeline.dictionary.training.sample import Sample
from sae_pipeline.dictionary.training.sparsity import SparsityController
from sae_pipeline.dictionary.training.state import State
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
        ranks: Ranks = ALONE,
        start: WarmStart | None = None,
        holders: Ranks = ALONE,
    ) -> None:
        """`ranks` share out each batch's rows, or else `holders` share out the latents."""
        self.recipe = recipe
        self.steps_done = 0
        self.between_steps = True
        """Only then is its state fit to be saved."""
        self.positions: dict[str, Tensor] = {}
        """Where it stands in each streamed source."""
        self._ranks = ranks
        self._keeps_numbers = start is not None

        typical = sample.typical(config.standardize)
        sae, normalizer = first_weights(architecture, config, recipe, typical, start, holders)
        self.sae = sae.to(device)
        self.config = sae.config
        self.split = sae.split
        self.latents = sae.split.latents
        take_from_first(sae, ranks)
        self.dtype = compute_dtype(config, self.latents * sae.wiring.encoder_width, device)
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
        prefixes = kept_prefixes(config.accumulate * recipe.batch_size, self.latents, recipe.nested_dropout)
        self._order = self._frequency_order(prefixes, device, start)
        self._prefixes = prefixes.view(config.accumulate, -1)[:, ranks.share(recipe.batch_size)].to(device)

    def _can_replay(self) -> bool:
        """A CUDA graph needs a steady number of non-zero codes. A fixed coefficient or a user's class may vary it."""
        is_steady = type(self.sae) in BUILT_IN.values() and self.sae.config.coefficient is None
        is_alone = self._ranks.count == 1 and self.split.is_whole
        return is_steady and is_alone and self._backend.name == "triton"

    def _frequency_order(self, prefixes: Tensor, device: str, start: WarmStart | None) -> FrequencyOrder | None:
        if not (self.recipe.nested_dropout or self.sae.is_ordered):
            return None
        order = FrequencyOrder(self.split, torch.cat([prefixes, prefixes.new_tensor(self.sae.group_ends)]), device)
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

        k = min(round(self.sae.k * self.recipe.k_multiple(self.steps_done)), self.latents)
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
            is_plain = (prefixes == self.latents) & scaled.is_typical  # neither dropout nor an outlier
            total = loss.total
            if self.dead.all_listed:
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
        l0 = self.split.total(fired.sum()) / len(is_plain)
        return torch.cat([torch.stack([total, fvu, l0]), fired])

    def _record(self, measured: Tensor) -> None:
        metrics, fired = measured.split([len(running_means.NAMES), self.sae.latents])
        self._means.add(metrics)
        self._controller.update(l0=metrics[running_means.NAMES.index("l0")])
        self.dead.record(fired)
        if self._order:
            self._order.record(fired)

    def reborn_latents(self) -> list[int]:
        return self.reborn.in_whole()

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call."""
        found = self._means.take()
        found["lr"] = self.recipe.rate(self.steps_done - 1)
        found["dead_fraction"] = self.dead.share_dead()
        if self.sae.penalty_start is not None:
            found["coefficient"] = float(self._controller.coefficient)
        return found

    def state(self) -> State:
        """What a resumed run needs, beside the number of steps done."""
        state = State()
        state.add_weights(self.sae, self._optimizer)
        state.add(self._controller.state() | self._means.state() | self._capacity.state() | self.positions)
        state.add(self.dead.state() | (self._order.state() if self._order else {}), latent_axis=0)
        return state

    def resume_at(self, steps_done: int) -> None:
        """Once its state has been loaded."""
        self.steps_done = steps_done
        self._optimizer.refresh()
        self.dead.update_list()
        self._capacity.update_size()

    def export(self, scratch: Path | None = None) -> Sae | None:
        """The SAE as it stands, on the CPU, for raw rows. Of a split one, only the first rank gets it."""
        is_sorted = self.sae.is_ordered and not self._keeps_numbers
        numbers = self._order.whole_ranks() if self._order and is_sorted else None
        return exported(self.sae, self.batches.normalizer, self._calibration_rows, scratch, numbers)
