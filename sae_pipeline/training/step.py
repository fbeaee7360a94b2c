"""The training step. On a GPU, only the occasional step that lists the dead latents waits for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.hardware import has_native_bfloat16
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.choice import backend_for, use_fastest_selection
from sae_pipeline.sae.auxk import aux_errors
from sae_pipeline.sae.base import Batch, Loss, Sae, new_sae
from sae_pipeline.sae.registry import BUILT_IN
from sae_pipeline.training.cuda_graph import CudaGraphStep
from sae_pipeline.training.initialization import calibrate, initialize, reserve_for_outliers
from sae_pipeline.training.normalizer import Normalizer
from sae_pipeline.training.optimizer import Optimizer
from sae_pipeline.training.ranking import Ranking, kept_prefixes
from sae_pipeline.training.ranks import Ranks
from sae_pipeline.training.reborn import Reborn
from sae_pipeline.training.recipe import Recipe
from sae_pipeline.training.row_scales import RowScales, Scaled
from sae_pipeline.training.sample import Sample
from sae_pipeline.training.sparsity import SparsityController
from sae_pipeline.training.warm_start import WarmStart

_FEWEST_AUX_ROWS, _MOST_AUX_ROWS = 128, 512
"""AuxK sees an eighth of a batch, within these: dead latents have no other gradient, so a noisy one is enough."""
_FEWEST_SKIP_ROWS = 1024
"""Every row bears on all of a skip, so a part of a larger batch gives a good enough gradient."""
_FEWEST_WEIGHTS_FOR_BFLOAT16 = 1 << 18


def compute_dtype(config: Training, weights: int, device: str) -> torch.dtype:
    gains = has_native_bfloat16(device) and weights >= _FEWEST_WEIGHTS_FOR_BFLOAT16
    return torch.bfloat16 if config.precision == "bfloat16" or (config.precision == "auto" and gains) else torch.float32


class Trainer:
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
        self.recipe, self._ranks, self.steps_done = recipe, ranks, 0
        self.between_steps = True
        """Only then is its state fit to be saved."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)  # for whatever a user's class draws
            self.sae = sae = new_sae(architecture, sample.wiring, config.model_copy(update=recipe.recorded))
        self.dtype = compute_dtype(config, sae.encoder.numel(), device)
        share = ranks.share(recipe.batch_size)
        sample = sample.typical(config.standardize)
        normalizer = Normalizer.fit(config, sample.stats, sample.rows, recipe.whiten, sample.wiring)
        normalizer = start.normalizer(normalizer) if start else normalizer
        if start is None or start.sae.latents < sae.latents:
            initialize(sae, normalizer, sample.rows)
        if start is None and sample.outliers is not None and not sample.wiring.is_transcoder:
            reserve_for_outliers(sae, normalizer, sample.outliers)
        if start:
            start.load_into(sae, normalizer, sample.rows)
        self._keeps_numbers = start is not None
        self._scales = RowScales(sample, normalizer, share, bool(config.balance), device)
        sae.to(device)
        for tensor in sae.state_dict().values():  # machines may round differently, and would never meet again
            ranks.from_first(tensor)
        self._normalizer, self._calibration_rows = (
            normalizer.on(device, self.dtype),
            sample.rows[-8192:].to(device, copy=True),
        )
        for shared in vars(self._normalizer).values():
            if isinstance(shared, Tensor):
                ranks.from_first(shared)
        self.positions: dict[str, Tensor] = {}
        """Where it stands in each streamed source."""
        self._optimizer = Optimizer(sae, recipe, self.dtype, normalizer.deviation, ranks)
        restarted = start.reborn if start else torch.zeros(0, dtype=torch.int64)
        self.reborn = Reborn(sae, self._optimizer, restarted, recipe.reborn_rate, ranks)
        self._backend = backend_for(sae.b_dec.device)
        self.kernels = (use_fastest_selection(sae.encoder) if config.precision == "auto" else self._backend).name
        self._sparsity = SparsityController(sae, device, start.coefficient if start else None)
        self.idle_steps = torch.zeros(sae.latents, dtype=torch.int64, device=device)
        self._reviving = torch.zeros(sae.latents, dtype=torch.bool, device=device)
        self._dead_first = torch.zeros_like(self.idle_steps)
        # Peak non-zero codes per batch, in the previous and the current interval. Sizes the CUDA graph's buffers.
        self._peak_codes = torch.zeros(2, dtype=torch.int64, device=device)

        self._totals = torch.zeros(4, device=device)
        """Since the last `metrics`: loss, FVU, L0, steps."""
        rows = recipe.batch_size // ranks.count
        self._row_weights = torch.full((rows,), 1 / len(sae.b_dec) / normalizer.deviation**2 / rows, device=device)
        # On an outlier, half the dictionary may pass its thresholds. So few leave most of a batch's codes to the rest.
        has_thresholds = sae.firing_margin(sae.b_enc) is not None
        self._most_outliers = max(sae.k * rows // (4 * sae.latents), 1) if has_thresholds else None
        is_ranked = recipe.nested_dropout or sae.is_ordered
        self._ranking, self._k = Ranking(sae.latents, device) if is_ranked else None, sae.k
        if self._ranking and start:
            self._ranking.start_at(start.usage.frequencies * recipe.batch_size, ranks)
        prefixes = kept_prefixes(config.accumulate * recipe.batch_size, sae.latents, recipe.nested_dropout)
        self._prefixes = prefixes.view(config.accumulate, -1)[:, share].to(device)
        # A CUDA graph needs a steady number of non-zero codes. A fixed coefficient or a user's class may vary it.
        steady = architecture in BUILT_IN.values() and config.coefficient is None
        self._graph_step = CudaGraphStep() if steady and ranks.count == 1 and self._backend.name == "triton" else None
        self._set_sizes()

    def step(self, batches: Iterable[Tensor]) -> None:
        """One update, from `accumulate` whole batches of raw rows."""
        self.between_steps = False
        if self.steps_done % min(max(self.recipe.dead_steps // 2, 8), 100) == 0 or self.steps_done in (1, 2, 4):
            self._refresh_dead_latents()
            if self._ranking:
                self._ranking.sort()
        self._k = min(round(self.sae.k * self.recipe.k_multiple(self.steps_done)), self.sae.latents)
        self._optimizer.schedule(self.steps_done)
        with self.reborn.hastened():
            if self._graph_step and (self._capacity or not self._sparsity.active):
                self._graph_step.run(self._update, list(batches), (len(self._dead), self._capacity, self._k))
            else:
                self._update(batches)
        if self.recipe.lift:  # AuxK turns a dead latent to where it is needed, but may never get it to fire
            amount = self.recipe.lift * self.recipe.rate(self.steps_done) * self._normalizer.deviation
            self.sae.b_enc.data.add_(self.idle_steps >= self.recipe.dead_steps, alpha=amount)
        self.steps_done, self.between_steps = self.steps_done + 1, True

    def _update(self, batches: Iterable[Tensor]) -> None:
        share, parts = 1 / (self.sae.config.accumulate * self._ranks.count), []
        for raw, prefixes in zip(batches, self._prefixes, strict=True):
            batch, scaled = self._prepare(raw[self._ranks.share(len(raw))], prefixes)
            loss, is_plain = self.sae.loss(batch), prefixes == self.sae.latents
            is_plain = is_plain & scaled.is_typical
            total = loss.total + self._aux_loss(batch, loss, is_plain) if len(self._dead) else loss.total
            (total * share).backward()
            with torch.no_grad():
                floors = scaled.floors[loss.codes.pattern.rows]
                fired = self._backend.latent_sums(loss.codes.pattern, (loss.codes.values.abs() > floors).float())
                fvu = (loss.errors * is_plain) @ self._row_weights / is_plain.float().mean().clamp(min=1e-6)
                l0 = fired.sum() / len(batch.targets)
                parts.append(torch.cat([torch.stack([total, fvu, l0]), fired]))
                if self._graph_step and self._sparsity.active:
                    found = loss.codes.pattern.found
                    self._peak_codes[1].clamp_(min=len(loss.codes.values) if found is None else found)
        self._optimizer.step()
        self._record(self._ranks.sum(sum(parts[1:], parts[0]) * share))

    def _prepare(self, raw: Tensor, prefixes: Tensor) -> tuple[Batch, Scaled]:
        normalizer, ranks, weights = self._normalizer, self._ranks, self._row_weights
        rows, predicted = normalizer.normalized(raw), self.sae.wiring.targets
        scaled = self._scales.of(rows, self._most_outliers)
        targets = rows[:, predicted]
        if self.sae.config.loss == "normalized_mse":
            floor = 1e-6 * targets.shape[1] * normalizer.deviation**2
            weights = 1 / len(raw) / (targets + normalizer.start[predicted]).square().sum(1).clamp(min=floor)
            weights = weights * (scaled.scales > 0)
        else:
            weights = weights * scaled.scales.square()
        inputs = normalizer.inputs(rows, self.dtype)
        if self.sae.config.skip:
            stride = max(self.recipe.batch_size // _FEWEST_SKIP_ROWS - 1, 0) | 1  # odd, to meet rows with dropout too
            targets = ops.less_product(targets, inputs, self.sae.W_skip, ranks.strided(self.recipe.batch_size, stride))
        batch = Batch(
            inputs,
            targets,
            weights,
            self._sparsity.coefficient,
            normalizer.deviation,
            self._capacity,
            ranks.count,
            ranks.number,
            ranks.gather,
            scaled.scales,
            self._ranking.places if self._ranking else None,
            prefixes if self.recipe.nested_dropout else None,
            self._k,
        )
        return batch, scaled

    def _aux_loss(self, batch: Batch, loss: Loss, is_plain: Tensor) -> Tensor:
        """Only on plain rows: typical ones without dropout."""
        size = self.recipe.batch_size
        stride = max(size // _MOST_AUX_ROWS, min(size // _FEWEST_AUX_ROWS, 8), 1)
        rows = self._ranks.strided(size, stride)
        errors = aux_errors(self.sae, self._dead, self._reviving[self._dead], batch.inputs[rows], loss.residual[rows])
        return self.recipe.aux_weight * stride * (errors @ (batch.weights * is_plain)[rows])

    def _refresh_dead_latents(self) -> None:
        """Lists the dead latents: at most 4·d at a time, taken in turns, so that AuxK's cost stays bounded."""
        if self.recipe.aux_weight:
            dead = (self.idle_steps >= self.recipe.dead_steps).nonzero()[:, 0]
            self._reviving.zero_().index_fill_(0, dead.roll(-self.steps_done * 7919)[: 4 * self.sae.width], True)
        self._peak_codes.copy_(self._peak_codes.flip(0))[1:].zero_()
        self._set_sizes()

    def _set_sizes(self) -> None:
        """Of the list of dead latents and the room for codes. Rounded up, a few CUDA graphs serve the whole run."""
        dead, entries = int(self._reviving.sum()), int(self._peak_codes[0])
        if self._graph_step and dead:
            dead = self.sae.width // 2 if dead <= self.sae.width // 2 else 4 * self.sae.width
        self._dead = self._dead_first.copy_((~self._reviving).byte().argsort(stable=True))[:dead]
        room = 1 << (2 * max(entries, self.sae.k * self.recipe.batch_size)).bit_length()
        self._capacity = min(room, self.sae.latents * self.recipe.batch_size) if entries and self._graph_step else None

    def _record(self, results: Tensor) -> None:
        self.idle_steps.add_(1).mul_(results[3:] == 0)
        self._totals[:3].add_(results[:3])
        self._totals[3:].add_(1)
        self._sparsity.update(results[2])
        if self._ranking:
            self._ranking.record(results[3:])

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call."""
        loss, fvu, l0, steps = self._totals.tolist()
        self._totals.zero_()
        found = {
            "loss": loss / steps,
            "fvu": fvu / steps,
            "l0": l0 / steps,
            "lr": self.recipe.rate(self.steps_done - 1),
        }
        found["dead_fraction"] = float((self.idle_steps >= self.recipe.dead_steps).float().mean())
        return found | ({} if self.sae.penalty_start is None else {"coefficient": float(self._sparsity.coefficient)})

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run needs, beside the number of steps done."""
        own = self._sparsity.state() | {"totals": self._totals}
        own |= {"idle_steps": self.idle_steps, "reviving": self._reviving, "entries": self._peak_codes}
        own |= self._ranking.state() if self._ranking else {}
        weights = {f"sae.{name}": tensor for name, tensor in self.sae.state_dict().items()}
        return weights | self._optimizer.moments() | own | self.positions

    def restore(self, state: dict[str, Tensor], steps_done: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps_done = steps_done
        self._optimizer.refresh()
        self._set_sizes()

    @torch.no_grad()
    def export(self) -> Sae:
        """The SAE as it stands, on the CPU, for raw rows."""
        with torch.random.fork_rng(devices=[]):
            sae = new_sae(type(self.sae), self.sae.wiring, self.sae.config).to(self.sae.b_dec.device)
        sae.load_state_dict(self.sae.state_dict())
        if sae.config.coefficient is None:
            calibrate(sae, self._normalizer.inputs(self._normalizer.normalized(self._calibration_rows), torch.float32))
        if sae.is_ordered and self._ranking and not self._keeps_numbers:
            sae.reorder(self._ranking.places.argsort())
        self._normalizer.fold(sae)
        return sae.cpu().eval()
