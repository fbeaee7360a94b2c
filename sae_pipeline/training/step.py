"""The training step. On a GPU, only the occasional step that lists the dead latents waits for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sae_pipeline.activations.storage.stats import Stats
from sae_pipeline.config.saes import Training
from sae_pipeline.hardware import has_native_bfloat16
from sae_pipeline.kernels.choice import backend_for, use_fastest_selection
from sae_pipeline.sae.auxk import aux_errors
from sae_pipeline.sae.base import Batch, Loss, Sae
from sae_pipeline.sae.registry import BUILT_IN
from sae_pipeline.training.cuda_graph import CudaGraphStep
from sae_pipeline.training.initialization import calibrate, initialize
from sae_pipeline.training.normalizer import Normalizer
from sae_pipeline.training.optimizer import Optimizer
from sae_pipeline.training.ranks import Ranks
from sae_pipeline.training.recipe import Recipe
from sae_pipeline.training.sparsity import SparsityController

SAMPLE_ROWS = 32768
_FEWEST_AUX_ROWS, _MOST_AUX_ROWS = 128, 512
"""AuxK sees an eighth of a batch, within these: dead latents have no other gradient, so a noisy one is enough."""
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
        stats: Stats,
        sample: Tensor,
        device: str = "cpu",
        ranks: Ranks = Ranks(),  # noqa: B008  (it is frozen)
    ) -> None:
        self.recipe, self._ranks, self.steps_done = recipe, ranks, 0
        self.between_steps = True
        """Only then is its state fit to be saved."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)  # for whatever a user's class draws
            self.sae = sae = architecture(sample.shape[1], config)
        self.dtype = compute_dtype(config, sae.encoder.numel(), device)
        normalizer = Normalizer.fit(config, stats, sample, recipe.whiten)
        initialize(sae, normalizer, sample)
        sae.to(device)
        for tensor in sae.state_dict().values():  # machines may round differently, and would never meet again
            ranks.from_first(tensor)
        self._normalizer, self._calibration_rows = (
            normalizer.on(device, self.dtype),
            sample[-8192:].to(device, copy=True),
        )
        for shared in (self._normalizer.origin, self._normalizer.start, self._normalizer.preconditioner):
            if shared is not None:
                ranks.from_first(shared)
        self.positions: dict[str, Tensor] = {}
        """Where it stands in each streamed source."""
        self._optimizer = Optimizer(sae, recipe, self.dtype, normalizer.deviation, ranks)
        self._backend = backend_for(sae.b_dec.device)
        self.kernels = (use_fastest_selection(sae.encoder) if config.precision == "auto" else self._backend).name
        self._sparsity = SparsityController(sae, device)
        self.idle_steps = torch.zeros(sae.latents, dtype=torch.int64, device=device)
        self._reviving = torch.zeros(sae.latents, dtype=torch.bool, device=device)
        self._dead_first = torch.zeros_like(self.idle_steps)
        # Peak non-zero codes per batch, in the previous and the current interval. Sizes the CUDA graph's buffers.
        self._peak_codes = torch.zeros(2, dtype=torch.int64, device=device)

        self._totals = torch.zeros(4, device=device)
        """Since the last `metrics`: loss, FVU, L0, steps."""
        rows = recipe.batch_size // ranks.count
        self._row_weights = torch.full((rows,), 1 / sae.width / normalizer.deviation**2 / rows, device=device)
        # A CUDA graph needs a steady number of non-zero codes. A fixed coefficient or a user's class may vary it.
        steady = architecture in BUILT_IN.values() and config.coefficient is None
        self._graph_step = CudaGraphStep() if steady and ranks.count == 1 and self._backend.name == "triton" else None
        self._set_sizes()

    def step(self, batches: Iterable[Tensor]) -> None:
        """One update, from `accumulate` whole batches of raw rows."""
        self.between_steps = False
        if self.steps_done % min(max(self.recipe.dead_steps // 2, 8), 100) == 0 or self.steps_done in (1, 2, 4):
            self._refresh_dead_latents()
        self._optimizer.schedule(self.steps_done)
        if self._graph_step and (self._capacity or not self._sparsity.active):
            self._graph_step.run(self._update, list(batches), (len(self._dead), self._capacity))
        else:
            self._update(batches)
        self.steps_done, self.between_steps = self.steps_done + 1, True

    def _update(self, batches: Iterable[Tensor]) -> None:
        share, parts = 1 / (self.sae.config.accumulate * self._ranks.count), []
        for raw in batches:
            batch = self._prepare(raw[self._ranks.share(len(raw))])
            loss = self.sae.loss(batch)
            total = loss.total + self._aux_loss(batch, loss) if len(self._dead) else loss.total
            (total * share).backward()
            with torch.no_grad():
                fired = self._backend.latent_sums(loss.codes.pattern, (loss.codes.values != 0).float())
                summary = torch.stack([total, loss.errors @ self._row_weights, fired.sum() / len(batch.targets)])
                parts.append(torch.cat([summary, fired]))
                if self._graph_step and self._sparsity.active:
                    found = loss.codes.pattern.found
                    self._peak_codes[1].clamp_(min=len(loss.codes.values) if found is None else found)
        self._optimizer.step()
        self._record(self._ranks.sum(sum(parts[1:], parts[0]) * share))

    def _prepare(self, raw: Tensor) -> Batch:
        normalizer, ranks, weights = self._normalizer, self._ranks, self._row_weights
        targets = normalizer.targets(raw)
        if self.sae.config.loss == "normalized_mse":
            floor = 1e-6 * self.sae.width * normalizer.deviation**2
            weights = 1 / len(raw) / (targets + normalizer.start).square().sum(1).clamp(min=floor)
        inputs = normalizer.inputs(targets, self.dtype)
        return Batch(
            inputs,
            targets,
            weights,
            self._sparsity.coefficient,
            normalizer.deviation,
            self._capacity,
            ranks.count,
            ranks.number,
            ranks.gather,
        )

    def _aux_loss(self, batch: Batch, loss: Loss) -> Tensor:
        size = self.recipe.batch_size
        stride = max(size // _MOST_AUX_ROWS, min(size // _FEWEST_AUX_ROWS, 8), 1)
        rows = slice(-self._ranks.share(size).start % stride, None, stride)
        errors = aux_errors(self.sae, self._dead, self._reviving[self._dead], batch.inputs[rows], loss.residual[rows])
        return self.recipe.aux_weight * stride * (errors @ batch.weights[rows])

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
            sae = type(self.sae)(self.sae.width, self.sae.config).to(self.sae.b_dec.device)
        sae.load_state_dict(self.sae.state_dict())
        if sae.config.coefficient is None:
            calibrate(sae, self._normalizer.inputs(self._normalizer.targets(self._calibration_rows), torch.float32))
        self._normalizer.fold(sae)
        return sae.cpu().eval()
