"""What every architecture shares."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, InstanceOf
from torch import Tensor, nn

from sae_pipeline.config.activations import Signal
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.dictionary.large_matrices import Allocate, row_blocks
from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.split import Split
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.errors import ConfigError
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.linear import linear
from sae_pipeline.kernels.ops import Codes
from sae_pipeline.kernels.pattern import Pattern

ROW_EPSILON = 1e-5


class WiredTraining(Training):
    """The settings of one dictionary, with its blocks. They reach `Sae.__init__` through any subclass's own."""

    wiring: InstanceOf[Wiring] = Field(exclude=True)
    holders: InstanceOf[Ranks] = Field(ALONE, exclude=True)
    """The ranks that its latents are shared out among."""
    allocate: Allocate = Field(torch.zeros, exclude=True)
    """Makes its encoder and its decoder."""


@dataclass(frozen=True)
class Home:
    """What a loaded dictionary can reach outside its checkpoint."""

    project_root: Path = field(default_factory=Path.cwd)
    """What local models and code in its `metadata` are relative to."""
    named_code: Collection[str] = ()
    """The user's own classes and models that may be imported for it."""
    find_features: Callable[[], Any] | None = None
    """Opens its features, if they are built."""
    attach: Callable[..., Any] | None = None
    """Hooks it into a model. `load_sae` provides this, since a dictionary knows nothing of models."""

    def features(self) -> Any:
        return self.find_features() if self.find_features else None


class Loss(NamedTuple):
    total: Tensor
    codes: Codes
    """As at inference."""
    errors: Tensor
    """[rows]: squared errors of those codes."""
    residual: Tensor
    """[rows, d]: their reconstruction minus the targets."""


class Defaults(NamedTuple):
    """What an architecture trains best with."""

    nested_dropout: float = 0.0
    k_start: float = 1.0
    lr: float = 1.0
    """A multiple of the rate that suits the run."""
    encoder_rate: float = 1.0
    bias_rate: float = 1.0
    """These two are further multiples, for the encoder and for `b_enc`."""
    decay_fraction: float = 0.35
    lift: float = 0.0
    """How fast a dead latent's bias rises, as a multiple of the learning rate."""
    momentum: float = 0.9
    """Adam's first beta."""
    update_rate: float = 1.0
    """A further multiple of the rate when it continues on new data, where its latents should not wander."""
    recorded: Mapping[str, Any] = MappingProxyType({})
    """Settings that a checkpoint is read with, and so must name."""


class Sae(nn.Module):
    """pre = (x - b_dec) · W_enc + b_enc;  codes = activate(pre);  x̂ = codes · W_dec + b_dec

    An architecture defines `activate`. For speed it also defines `sparse_codes`, the same on sparse operations.
    Its `wiring` makes it an SAE, a crosscoder, or a transcoder, which does not subtract `b_dec` and may add
    x · W_skipᵀ. The blocks of `encoder` lie below each other, and those of `W_dec` side by side.
    """

    W_skip: nn.Parameter
    """[target width, width], with `skip`. A cross-layer transcoder has its layers' below each other."""
    source_scales: Tensor
    """[sources] of a crosscoder: with these, its sources have equal variance."""

    latent_axes: ClassVar[dict[str, int | None]] = {
        "encoder": 0,
        "b_enc": 0,
        "W_dec": 0,
        "b_dec": None,
        "W_skip": None,
        "source_scales": None,
    }
    """The axis along which each tensor has an entry for every latent, or None if it has no such axis."""
    penalty_start: ClassVar[float | None] = None
    """Set where sparsity comes from `penalty`: the coefficient, times the width, that training starts from."""
    default_aux_weight: ClassVar[float] = 1 / 32
    defaults: ClassVar[Defaults] = Defaults()
    is_ordered: ClassVar[bool] = False
    """Its loss needs the latents' `frequency_rank`, and its checkpoints have the commonest first."""
    opens_saelens: ClassVar[str | None] = None
    """The SAELens architecture whose checkpoints open as this class."""
    signal_scaled: ClassVar[tuple[str, ...]] = ("b_enc", "b_dec")
    """Parameters in the units of the rows, whose learning rate follows the rows' scale."""

    rates: ClassVar[dict[str, float]] = {"encoder": 0.5}
    """Multiples of the learning rate. What sets a threshold is as large as a code, and needs larger steps."""

    def __init__(self, width: int, config: Training) -> None:
        super().__init__()
        wired = config if isinstance(config, WiredTraining) else WiredTraining.model_construct(wiring=Wiring.sae(width))
        if wired is config:
            config = Training.model_construct(**_settings_of(config))
        self.wiring = wired.wiring
        self.config = config
        self.width = width
        layers = len(self.wiring.encoders)  # the settings are for one layer of a cross-layer transcoder
        self.split = Split(layers * (config.latents or 8 * self.wiring.encoder_width), wired.holders)
        self.latents: int = self.split.own.stop - self.split.own.start
        """Those that this process holds, which are all of them unless it trains a part."""
        self.k = layers * config.k
        if self.k > self.split.latents:
            raise ConfigError(
                f"`k` is {self.k}, and there are {self.split.latents} latents. Lower it, or set `latents`."
            )
        self.metadata: dict[str, Any] = {}
        """Where the checkpoint's rows came from."""
        self.home = Home()

        target_width = self.wiring.target_width
        self.encoder = nn.Parameter(wired.allocate(self.latents, self.wiring.encoder_width))
        self.b_enc = nn.Parameter(torch.zeros(self.latents))
        self.W_dec = nn.Parameter(wired.allocate(self.latents, target_width))
        self.b_dec = nn.Parameter(torch.zeros(target_width))
        if config.skip:
            self.W_skip = nn.Parameter(torch.zeros(target_width, self.wiring.encoder_width))
        if len(self.wiring.decoders) > 1:
            self.register_buffer("source_scales", torch.ones(len(self.wiring.decoders)))

    @property
    def W_enc(self) -> Tensor:
        """[d, latents]"""
        return self.encoder.T

    @property
    def is_hosted(self) -> bool:
        """Whether its encoder and decoder have stayed on the host, while it computes on a device."""
        return self.W_dec.device != self.b_dec.device

    @property
    def rescales_rows(self) -> bool:
        """Whether it takes every row at one norm, as SAELens's `constant_norm_rescale` does."""
        return bool(self.metadata.get("foreign", {}).get("constant_norm_rescale"))

    @property
    def _centres_rows(self) -> bool:
        return bool(self.metadata.get("foreign", {}).get("center_writing_weights"))

    def activate(self, pre: Tensor) -> Tensor:
        """Dense codes from pre-activations [rows, latents]. Each row must depend on that row alone."""
        raise NotImplementedError(f"{type(self).__name__} must define activate(pre).")

    def encode(self, x: Tensor) -> Tensor:
        read_sites = len(self.wiring.read_sites)
        if read_sites > 1:
            x = self._given(x, (read_sites, self.width // read_sites), "rows").flatten(-2)
        x = self._given(x, self.width, "rows")
        if self.config.standardize:
            x = standardize(x)
        if self.rescales_rows:
            x = x / self.decoded_scale(x)
        if self.wiring.reconstructs:
            x = x - self.b_dec
        pre = self._pre_activations(x)
        return self.capped(self._activated(pre.reshape(-1, self.latents))).reshape(pre.shape)

    def encode_layer(self, layer: int, x: Tensor) -> Tensor:
        """[rows, one layer's latents] of a cross-layer transcoder, from that layer's input alone."""
        latents = self.wiring.latents_of(range(layer, layer + 1), self.latents)
        pre = x.new_zeros((len(x), self.latents))
        pre[:, latents] = self._read(x, latents)
        return self._activated(pre)[:, latents]

    def _pre_activations(self, x: Tensor) -> Tensor:
        parts = []
        for number, block in enumerate(self.wiring.encoders):
            latents = self.wiring.latents_of(range(number, number + 1), self.latents)
            read = x[..., self.wiring.input_columns(block)]
            parts.append(self._read(read, latents))
        return _side_by_side(parts)

    def _read(self, x: Tensor, latents: slice) -> Tensor:
        """The pre-activations of those latents."""
        encoder = self.encoder[latents]
        bias = self.b_enc[latents]
        if self.is_hosted:
            return _side_by_side(
                [nn.functional.linear(x, rows, bias[at]) for at, rows in row_blocks(encoder, x.device)]
            )
        return linear(x, encoder, bias)

    def _given(self, values: Tensor, width: int | tuple[int, int], what: str) -> Tensor:
        if not isinstance(values, Tensor | np.ndarray):
            raise ConfigError(
                f"Give {what} as a tensor or an array, not {type(values).__name__}; index a reader first."
            )
        if isinstance(width, tuple) and tuple(values.shape[-2:]) != width:
            raise ConfigError(
                f"This {self.wiring.kind} takes [..., {width[0]}, {width[1]}], not the shape {list(values.shape)}. "
                "Stack its sources' rows, as in torch.stack([a, b], -2)."
            )
        if isinstance(width, int) and tuple(values.shape[-1:]) != (width,):
            raise ConfigError(f"This SAE takes {what} of width {width}, not the shape {list(values.shape)}.")
        return (values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))).to(self.b_dec)

    def _activated(self, pre: Tensor) -> Tensor:
        codes = self.activate(pre)
        if not isinstance(codes, Tensor) or codes.shape != pre.shape or not codes.is_floating_point():
            if isinstance(codes, Tensor):
                found = f"{codes.dtype} {list(codes.shape)}"
            else:
                found = type(codes).__name__
            raise ConfigError(
                f"{type(self).__name__}.activate returned {found} for {list(pre.shape)}. "
                "Return floats of that shape, with zeros for the latents that do not fire."
            )
        return codes

    def decode(self, codes: Tensor, like: Tensor | None = None) -> Tensor:
        """`like` is the input, which a skip needs, and per-row standardization in order to be undone."""
        codes = self._given(codes, self.latents, "codes")
        parts = []
        for block in self.wiring.decoders:
            latents = self.wiring.latents_of(block.encoders, self.latents)
            parts.append(codes[..., latents] @ self.W_dec[latents, self.wiring.target_columns(block)])
        decoded = _side_by_side(parts) + self.b_dec
        return self.wiring.shaped(self.restore(decoded, like))

    def restore(self, decoded: Tensor, like: Tensor | None) -> Tensor:
        if self.config.skip:
            if like is None:
                raise ConfigError("This transcoder has a skip from its input, so call decode(codes, like=x).")
            return decoded + self._skipped(like).to(decoded.dtype)
        if self.rescales_rows:
            if like is None:
                raise ConfigError("This SAE scales each row by its norm, so call decode(codes, like=x).")
            decoded = decoded * self.decoded_scale(self._given(like, self.width, "rows").to(decoded.dtype))
        if not self.config.standardize:
            if like is not None and self._centres_rows:
                return decoded + self._given(like, self.width, "rows").to(decoded.dtype).mean(-1, keepdim=True)
            return decoded
        if like is None:
            raise ConfigError("This SAE standardizes each row, so call decode(codes, like=x).")
        deviation, mean = torch.std_mean(self._given(like, self.width, "rows").to(decoded.dtype), -1, keepdim=True)
        return decoded * (deviation + ROW_EPSILON) + mean

    def _skipped(self, x: Tensor) -> Tensor:
        """`x` may be flat, or as `encode` takes it."""
        layers = len(self.wiring.encoders)
        if layers > 1 and x.shape[-1] != self.width:
            x = self._given(x, (layers, self.wiring.encoder_width), "rows").flatten(-2)
        inputs = self._given(x, self.width, "rows").chunk(layers, -1)
        return _side_by_side(list(map(nn.functional.linear, inputs, self.W_skip.chunk(layers))))

    def decoder_triangle(self) -> list[Tensor]:
        """For each layer of a cross-layer transcoder, a view of what it writes to itself and the later ones."""
        rows = self.W_dec.data.chunk(len(self.wiring.encoders))
        return [own[:, layer * self.wiring.widths[-1] :] for layer, own in enumerate(rows)]

    def decoded_scale(self, x: Tensor) -> Tensor:
        """[..., 1]: the factor that a decoder row gets in the reconstruction of each of these rows."""
        if self.config.standardize and not self.config.skip:
            return x.std(-1, keepdim=True) + ROW_EPSILON
        if self.rescales_rows:
            seen = x - x.mean(-1, keepdim=True) if self._centres_rows else x
            scale: Tensor = seen.norm(dim=-1, keepdim=True) / self.width**0.5
            return scale.masked_fill(scale == 0, 1)
        return torch.ones_like(x[..., :1])

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), like=x)

    def attach(
        self,
        model: nn.Module | None = None,
        source: str | None = None,
        dtype: torch.dtype | None = None,
        *,
        module: str | None = None,
        signal: Signal = "output",
        target: str | None = None,
    ) -> Any:
        """Hooks its site in `model`, or else in a newly loaded one, until `detach()` or the end of a `with` block.

        That is loaded in `dtype`, or else in float32 if it fits. `module` names another site.
        For a transcoder it is the module to stand in for, or else the input's, with `target` as the one to predict.
        It returns a `sae_pipeline.Attached`.
        """
        if self.home.attach is None:
            raise ConfigError("Only an SAE that `load_sae` has opened can be attached. Save it, and load it.")
        return self.home.attach(self, model, source, dtype, module=module, signal=signal, target=target)

    def capped(self, values: Tensor) -> Tensor:
        cap = self.config.soft_cap
        return values if cap is None else cap * torch.tanh(values / cap)

    @property
    def group_ends(self) -> list[int]:
        """The values that its loss compares a `frequency_rank` with."""
        return []

    def sparse_codes(self, batch: Batch) -> Codes:
        """By default `activate` on a dense product, with a dense backward pass."""
        weight = self.encoder.to(batch.inputs.dtype)
        dense = self._activated(nn.functional.linear(batch.inputs, weight).float() + self.b_enc)
        rows, latents = dense.nonzero(as_tuple=True)
        return Codes(Pattern.of_entries(rows, latents, len(dense), self.latents), dense[rows, latents])

    def penalty(self, codes: Codes, batch: Batch) -> Tensor:
        """Summed over the batch: L1 by default."""
        sizes = codes.values.abs()
        return (sizes.sum() if batch.scales is None else sizes @ batch.scales[codes.pattern.rows]) / batch.deviation

    def loss(self, batch: Batch) -> Loss:
        codes = self.sparse_codes(batch)
        loss = self.reconstruction_loss(codes, batch)
        if self.penalty_start is None:
            return loss
        return self.penalized(loss, self.penalty(codes, batch), batch)

    def reconstruction_loss(self, codes: Codes, batch: Batch) -> Loss:
        kept = codes = codes.with_values(self.capped(codes.values))
        if batch.frequency_rank is not None and batch.prefixes is not None:
            pattern = codes.pattern
            kept = codes.with_values(
                codes.values * (batch.frequency_rank[pattern.latents] < batch.prefixes[pattern.rows])
            )
        if self.split.is_whole:
            errors, residual = ops.squared_errors(kept, self.W_dec, self.b_dec, batch.targets)
        else:
            residual = self.decoded(kept) + self.b_dec - batch.targets
            errors, residual = residual.square().sum(1), residual.detach()
        return Loss(errors @ batch.weights, codes, errors, residual)

    def decoded(self, codes: Codes) -> Tensor:
        """codes · W_dec in a training step, summed over the parts."""
        return self.split.total(ops.decode(codes, self.W_dec))

    def nested_errors(self, codes: Codes, group: Tensor, groups: int, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """[groups, rows] squared errors, and the residuals, of reconstructing from the first 1, 2, ... groups."""
        grouped = codes.with_values(self.capped(codes.values)).in_groups(group, groups)
        residuals = [self.b_dec - batch.targets]
        for part in self.decoded(grouped).view(groups, *batch.targets.shape).unbind():
            residuals.append(residuals[-1] + part)
        errors = torch.stack([torch.linalg.vecdot(each, each) for each in residuals[1:]])
        return errors, [each.detach() for each in residuals[1:]]

    def penalized(self, loss: Loss, penalty: Tensor, batch: Batch) -> Loss:
        penalty = self.split.total(penalty)
        return loss._replace(total=loss.total + batch.sparsity.coefficient * penalty / len(batch.targets))

    def firing_margin(self, pre: Tensor) -> Tensor | None:
        """How far above its threshold each latent is, for architectures whose L0 a threshold sets."""
        return None

    def raise_threshold(self, amount: Tensor) -> None:
        """Lowers every firing margin by `amount`."""
        self.b_enc.data -= amount

    def saelens_form(self) -> tuple[str, dict[str, Tensor]] | None:
        """SAELens's name for it, and its tensors beside W_enc, W_dec and b_dec; None if SAELens has no such SAE."""
        return None

    def load_saelens_form(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            getattr(self, name).data.copy_(tensor)


def standardize(x: Tensor) -> Tensor:
    if not x.numel():  # torch would warn
        return x
    deviation, mean = torch.std_mean(x, -1, keepdim=True)
    return (x - mean) / (deviation + ROW_EPSILON)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """One part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _settings_of(config: Training) -> dict[str, Any]:
    """The training settings alone, without the keys that a subclass adds."""
    return {key: value for key, value in config if key in Training.model_fields}


def new_sae(
    architecture: type[Sae], wiring: Wiring, config: Training, holders: Ranks = ALONE, allocate: Allocate = torch.zeros
) -> Sae:
    """A dictionary of zeros with those blocks. With several `holders`, it is this rank's part."""
    wired = WiredTraining.model_construct(wiring=wiring, holders=holders, allocate=allocate, **_settings_of(config))
    return architecture(wiring.input_width, wired)


def evened(sae: Sae, targets: Tensor) -> Tensor:
    """Flat targets or decoder rows, with all the sites that the dictionary writes at one scale."""
    blocks = len(sae.wiring.decoders)
    if blocks == 1:
        return targets
    return targets * sae.source_scales.to(targets.device).repeat_interleave(sae.wiring.target_width // blocks)
