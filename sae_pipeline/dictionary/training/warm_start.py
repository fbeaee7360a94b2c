"""Starting from a trained SAE: one's own last version, or that of `init_from`."""

import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.activations.storage.outliers import outliers_at_any
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Sae, evened, standardize
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.dictionary.latent_axes import latent_tensors
from sae_pipeline.dictionary.placement import decode_sparse, sparse_form
from sae_pipeline.dictionary.training.initialization import calibrate
from sae_pipeline.dictionary.training.job import Update
from sae_pipeline.dictionary.training.normalizer import Normalizer
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.errors import ConfigError

_FEWEST_ROWS = 8192
_FIRINGS_PER_LATENT = 64
_FAMILIAR = 1.25
"""New rows of the same kind have up to this many times the error of rows that were trained on."""
_MOST_REBORN = 0.25


@dataclass
class Usage:
    """How an SAE does on some rows, outliers aside."""

    rows: Tensor
    residuals: Tensor
    """With a crosscoder's sources at one scale, as in all that follows."""
    variance: float
    """Of the targets, summed over their dimensions."""
    frequencies: Tensor
    energies: Tensor
    """[latents]: about what the error per row would rise by without each."""

    @classmethod
    @torch.no_grad()
    def of(cls, sae: Sae, rows: Tensor) -> "Usage":
        rows = rows[: max(_FEWEST_ROWS, _FIRINGS_PER_LATENT * sae.latents // sae.k)]
        rows = standardize(rows) if sae.config.standardize else rows
        rows = rows[~outliers_at_any(rows, sae.wiring.sites)]
        residuals = []
        fired, squares = torch.zeros((2, sae.latents), device=sae.b_dec.device)
        for part in rows.to(sae.b_dec.device).split(max((1 << 22) // sae.latents, 64)):
            x = part[:, sae.wiring.inputs]
            targets = part[:, sae.wiring.targets]
            codes = sae.encode(sae.wiring.shaped(x))
            pattern, values = sparse_form(codes)
            rebuilt = decode_sparse(sae, pattern, values)
            rebuilt = sae.restore(rebuilt, x) if sae.config.skip else rebuilt
            residuals.append(evened(sae, targets - sae.b_dec - rebuilt).cpu())
            fired += pattern.latents.bincount(minlength=sae.latents)
            squares += codes.square_().sum(0)
        energies = squares * torch.cat(
            [evened(sae, rows).square().sum(1) for _, rows in row_blocks(sae.W_dec, squares.device)]
        )
        variance = float(evened(sae, rows[:, sae.wiring.targets]).var(0, correction=0).sum())
        return cls(rows, torch.cat(residuals), variance, fired.cpu() / len(rows), energies.cpu() / len(rows))

    @property
    def error(self) -> float:
        return float(self.residuals.square().sum(1).mean())


@dataclass
class WarmStart:
    sae: Sae
    """For raw rows."""
    usage: Usage
    keeps_scale: bool = False
    """A code means as much afterwards as it did."""
    coefficient: float | None = None
    reborn: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    unexplained: Usage | None = None
    """The rows that reborn latents start from."""

    @classmethod
    def from_other(cls, sae: Sae, config: Training, wiring: Wiring, rows: Tensor) -> "WarmStart":
        """It is moved to the rows' centre, and to their scale, if that fits them better: as at another layer."""
        if sae.wiring != wiring and (sae.wiring.is_paired or wiring.is_paired):
            raise ConfigError(f"`init_from` is {sae.wiring}, and this is {wiring}. Name another.")
        if sae.config.skip and not config.skip:
            raise ConfigError("`init_from` has a skip. Set `skip: true`.")
        if sae.wiring != wiring:
            raise ConfigError(f"`init_from` has width {sae.width}, and the rows {rows.shape[1]}. Name another SAE.")
        if sae.latents > (config.latents or sae.latents):
            raise ConfigError(
                f"`init_from` has {sae.latents:,} latents, which is more than `latents`. Remove that key."
            )
        if sae.rescales_rows:
            raise ConfigError("`init_from` has `constant_norm_rescale`, which training does not offer. Name another.")
        if sae.config.standardize != config.standardize:
            raise ConfigError(f"`init_from` has `standardize: {str(sae.config.standardize).lower()}`. Set the same.")
        if wiring.is_paired:
            return cls(sae, Usage.of(sae, rows))
        typical = Usage.of(sae, rows[:2048]).rows
        # We train on rows of unit variance, and fold their scale into the decoder.
        ratio = float(sae.W_dec.norm(dim=1).mean()) / float(typical.var(0).mean().sqrt().clamp(min=1e-30))
        candidates = (sae, *(_moved(sae, typical.mean(0), each) for each in (1.0, ratio)))
        best = min(candidates, key=lambda each: Usage.of(each, rows[:2048]).error)
        return cls(best, Usage.of(best, rows))

    @classmethod
    def from_own(
        cls,
        sae: Sae,
        usage: Usage,
        new_rows: Tensor,
        new_fraction: float,
        old_error: float | None,
        dead_rows: int,
        update: Update,
    ) -> "WarmStart":
        """`usage` is on all the data. The least useful unlabelled latents make way, as far as the new rows need it."""
        if len(new_rows) < 2:
            return cls(sae, usage, True, update.coefficient)
        new = usage if new_fraction == 1 else Usage.of(sae, new_rows)
        if old_error is None:
            old_error = (
                (usage.error - new_fraction * new.error) / (1 - new_fraction) if new_fraction < 0.9 else new.error
            )
        excess = new_fraction * (new.error - _FAMILIAR * max(old_error, 0))
        novelty = max(excess / max(usage.error, 1e-30), 0)  # the share of the error that is due to their kind
        energies = usage.energies + new_fraction * new.energies
        energies[update.labelled] = torch.inf
        dead = int((energies == 0).sum()) if len(usage.rows) >= dead_rows else 0
        count = max(round(min(novelty, _MOST_REBORN) * sae.latents), dead if novelty else 0)
        reborn = (
            energies.argsort(stable=True)[: min(count, len(new.rows), sae.latents - len(update.labelled))].sort().values
        )
        return cls(sae, usage, True, update.coefficient, reborn, new)

    def normalizer(self, fitted: Normalizer) -> Normalizer:
        if not self.keeps_scale:
            return fitted
        scale = fitted.scale[fitted.wiring.targets]
        norms = torch.cat([(rows * scale).norm(dim=1) for _, rows in row_blocks(self.sae.W_dec, scale.device)])
        return fitted.grown(1 / float(norms.mean()))

    @torch.no_grad()
    def load_into(self, sae: Sae, normalizer: Normalizer, sample: Tensor) -> None:
        """Undoes `Normalizer.fold`. Any further latents of `sae` stay as they are."""
        old = {name: each.cpu() for name, each in self.sae.state_dict().items()}
        old |= {name: old[name][sae.split.own] for name in ("encoder", "W_dec")}
        first = slice(len(old["W_dec"]))
        read = sae.wiring.inputs
        predicted = sae.wiring.targets
        decoder = old["W_dec"] * normalizer.scale[predicted]
        origin = normalizer.origin
        scale = normalizer.scale
        growth = decoder.norm(dim=1).clamp(min=1e-12)  # of each code, once its decoder row has unit norm
        self._copy_other_tensors(sae, growth)
        sae.b_dec.copy_((old["b_dec"] - origin[predicted]) * scale[predicted])
        sae.W_dec[first] = decoder / growth[:, None]
        sae.encoder[first] = old["encoder"] * growth[:, None]
        sae.b_enc[first] += sae.encoder[first] @ (origin[read] - (old["b_dec"] if sae.wiring.reconstructs else 0))
        readers = [sae.encoder[first]]
        if sae.config.skip:
            sae.W_skip.copy_(old.get("W_skip", 0) * scale[predicted, None])
            sae.b_dec.add_(sae.W_skip @ origin[read])
            readers.append(sae.W_skip.data)
        inverse = None if normalizer.preconditioner is None else normalizer.preconditioner.double().inverse().float()
        for weight in readers:
            weight /= scale[read]
            if inverse is not None:
                weight.copy_(weight @ inverse)
        if len(self.reborn):
            self._rebirth(sae, normalizer)
        if type(sae) is not type(self.sae) or not self.keeps_scale:
            calibrate(sae, normalizer.inputs(normalizer.normalized(sample[:1024]), torch.float32))

    def _copy_other_tensors(self, sae: Sae, growth: Tensor) -> None:
        """Those that both have, apart from the encoder and the decoder. Biases and thresholds grow with the codes."""
        old_per_latent = dict(latent_tensors(self.sae))
        per_latent = dict(latent_tensors(sae))
        for name in (per_latent.keys() & old_per_latent.keys()) - {"encoder", "W_dec"}:
            old = old_per_latent[name][sae.split.own].cpu()
            if old.ndim == 1 and name in ("threshold", *sae.signal_scaled):
                old = old * growth
            if old.shape[1:] == per_latent[name].shape[1:]:
                per_latent[name][: len(old)] = old

        old_tensors = self.sae.state_dict()
        for name, tensor in sae.state_dict().items():
            if name not in per_latent and name in old_tensors and tensor.shape == old_tensors[name].shape:
                tensor.copy_(old_tensors[name])

    def _rebirth(self, sae: Sae, normalizer: Normalizer) -> None:
        """Each points at what one new row has left over, and fires on the few rows that are most like that."""
        assert self.unexplained is not None
        residuals = self.unexplained.residuals
        random = torch.Generator().manual_seed(sae.config.seed)
        picks = torch.multinomial(residuals.square().sum(1) + 1e-20, len(self.reborn), generator=random)
        directions = normalize(residuals[picks])
        inputs = normalizer.inputs(normalizer.normalized(self.unexplained.rows[:2048]), torch.float32)
        read = directions if sae.wiring.reconstructs else normalizer.normalized(self.unexplained.rows[picks])
        split = sae.split
        encoder = normalize(normalizer.inputs(read, torch.float32)) * split.gathered(sae.encoder.norm(dim=1)).median()
        is_own = split.holds(self.reborn)
        reborn = self.reborn[is_own] - split.own.start
        for _, tensor in latent_tensors(sae):
            if tensor.ndim == 1:
                tensor[reborn] = split.gathered(tensor).median()
        weakest = split.kth_largest(inputs[:256] @ sae.encoder.T + sae.b_enc, sae.k).median()
        rank = max(round(len(inputs) * sae.k / split.latents), 1)
        sae.b_enc[reborn] = weakest - (encoder[is_own] @ inputs.T).topk(min(rank, len(inputs))).values[:, -1]
        sae.W_dec[reborn] = directions[is_own]
        sae.encoder[reborn] = encoder[is_own]


@torch.no_grad()
def _moved(sae: Sae, centre: Tensor, ratio: float) -> Sae:
    moved = copy.deepcopy(sae)
    moved.b_dec.copy_(centre)
    moved.encoder.mul_(ratio)
    moved.W_dec.div_(ratio)
    return moved
