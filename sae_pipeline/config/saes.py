"""The `saes` section."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from sae_pipeline.config import user_code
from sae_pipeline.config.activations import Precision
from sae_pipeline.config.architectures import ARCHITECTURES, settings_classes
from sae_pipeline.config.cluster import Cluster
from sae_pipeline.config.fields import Count, NonNegative, Number, OneOrMany, Positive, Section, Share, Text, Whole
from sae_pipeline.config.labels import Labels
from sae_pipeline.errors import suggest

CHECKPOINT_SECONDS = 300
OUTWEIGHED = 8
"""A source with so many times less variance than another hardly counts in the loss."""
BALANCING = (
    "To weigh the sources alike, set `balance: true` with `architecture: topk`, or `standardize: true` with any."
)
_LEAST_ROWS = 1 << 20
_MOST_DEFAULT_EPOCHS = 8
_NOT_ACROSS_LAYERS = ("on_new_data", "eval_data", "loss", "clip", "soft_cap", "nested_dropout")
_SETTINGS: Any = settings_classes()
_OWN_KEYS = {"options", *(key for settings in _SETTINGS for key in settings.model_fields)}
"""Keys that only some architectures have. A user's own class may read any of them."""


class Training(Section, *_SETTINGS):  # type: ignore[misc]
    """Everything that decides an SAE's weights, given its rows, with the keys of every architecture."""

    architecture: Text = "topk"
    """A built-in name, or `module:Class` for your own."""
    latents: Count | None = None
    """The dictionary's size: 8 times the width of `data`, or of one crosscoded source, when unset."""
    k: Count = 32
    """Wanted active latents per row, for every architecture."""
    rows: Count | None = None
    """Rows to train on, repeating the data as needed."""
    epochs: Positive | None = None
    """Passes over the data, in place of `rows`."""
    batch_size: Count | None = None
    """Rows per batch: the sum of the mixture's quotas, else 1,024 or fewer for little data."""
    accumulate: Count = 1
    """Batches per optimizer step."""
    seed: Whole = 0
    """Seeds the initial weights and the batch order."""
    lr: Positive | None = None
    """The peak learning rate. Follows the run's length and width when unset."""
    schedule: Literal["linear", "cosine"] = "linear"
    """Constant then linear to zero, or warm-up then cosine."""
    warmup_fraction: Share | None = None
    """The share of steps that warm up."""
    decay_fraction: Share | None = None
    """The share of steps that decay, for the linear schedule."""
    loss: Literal["mse", "normalized_mse"] = "mse"
    """Plain squared error, or each row's error over its own squared norm."""
    clip: Positive | None = None
    """A cap on the gradient's global norm."""
    precision: Precision = "auto"
    """What the encoder's product is computed in. Weights stay float32."""
    b_dec_init: Literal["geometric_median", "mean", "zero"] = "geometric_median"
    """Where the decoder's bias starts."""
    mean_center: bool | None = None
    """Subtract the training mean: on, unless the data is marked `normalized`."""
    target_norm: NonNegative | None = None
    """The RMS norm that rows are scaled to: the root of the width when unset, 0 for no scaling."""
    standardize: bool = False
    """Standardize each row by its own mean and deviation, and undo that after decoding."""
    soft_cap: Positive | None = None
    """Codes become c·tanh(z/c)."""
    whiten: Share | None = None
    """The encoder trains on rows times covariance^(-whiten). 0 turns it off."""
    aux_weight: NonNegative | None = None
    """The weight of the AuxK loss that revives dead latents. 0 turns it off."""
    dead_window: Count | None = None
    """Rows without firing after which a latent counts as dead."""
    skip: bool | None = None
    """For a transcoder: add a linear map from the input to the prediction."""
    balance: bool | None = None
    """Weigh the sources of a mixture by their quotas alone, whatever their scales."""
    options: dict[str, JsonValue] | None = None
    """Settings for your own architecture."""
    shuffle_rows: Count = 4_194_304
    """Up to this many rows, an epoch is a full permutation."""
    buffer_rows: Count = 262_144
    """Above `shuffle_rows`, the size of the buffer that shuffled blocks are read through."""

    @field_validator("architecture")
    @classmethod
    def _known_architecture(cls, name: str) -> str:
        if name not in ARCHITECTURES and not user_code.is_reference(name):
            raise ValueError(f"{name!r} is neither built in nor `module:Class`. {suggest(name, ARCHITECTURES)}")
        return name

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.rows and self.epochs:
            raise ValueError("give `rows` or `epochs`, not both")
        if self.latents and self.k > self.latents:
            raise ValueError(f"`k` cannot exceed `latents` ({self.latents}); lower it")
        own = ARCHITECTURES.get(self.architecture)
        for key in sorted(_OWN_KEYS - own.settings.model_fields.keys()) if own else ():
            if getattr(self, key) is not None:
                raise ValueError(f"`{key}` has no effect on {self.architecture}; remove it")
        return self


class Conventions(Section):
    """What another library's checkpoint needs, and may not state."""

    norm_scaling_factor: Positive | None = None
    """For a `checkpoint`: what its rows were multiplied by in training."""
    center_writing_weights: bool | None = None
    """For a `checkpoint`: whether each of its rows had its own mean subtracted."""


class SaeConfig(Training, Conventions):
    data: Text | Annotated[dict[Text, Count], Field(min_length=1)]
    """`set/site`, or rows per batch from each of several."""
    target: Text | None = None
    """Makes it a transcoder, which predicts this `set/site` from `data`."""
    crosscode: list[Text] | None = None
    """In place of `data`, makes it a crosscoder: one dictionary for the paired rows of several `set/site`s."""
    cross_layer: Annotated[list[tuple[Text, Text]], Field(min_length=2)] | None = None
    """Makes it one transcoder for all `layers`. `true` in the file stands for each layer's input and target."""
    checkpoint: Text | None = None
    """Judge this SAE, and train none: a folder, an `hf://` URL or `saelens:RELEASE/SAE_ID`. `*` is the layer."""
    eval_data: Annotated[list[Text], OneOrMany] = []
    """Further `set/site`s that it is scored on."""
    init_from: Text | None = None
    """Start from an SAE of this project, a checkpoint's folder or an `hf://` URL."""
    kl_tokens: Count | None = None
    """Finish the decoder on the model's own predictions, for this many tokens."""
    on_new_data: Literal["retrain", "continue"] = "retrain"
    """`continue` goes on from the published SAE, whose latents keep their numbers."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Every five minutes when unset."""
    keep_checkpoints: Whole = 3
    """How many intermediate checkpoints, and how many earlier trainings, are kept."""
    devices: Count = 1
    """Train on this many devices per machine."""
    split: Literal["latents"] | None = None
    """Share out the latents among the devices. When unset, that is done only if the dictionary does not fit on one."""
    cluster: Cluster = Cluster()
    """Settings for several machines."""
    tensorboard: bool = False
    """Also write TensorBoard events."""
    wandb: Text | None = None
    """Also log to this Weights & Biases `project` or `entity/project`."""
    auto_retrain: bool = True
    """False keeps the schedule and the sensor away from this SAE."""
    eval_rows: Count = 65_536
    """A cap on the held-out rows that are evaluated, per source."""
    eval_items: Whole = 64
    """A cap on the windows or images that are run through the model for evaluation. 0 skips that."""
    report_rows: Count = 131_072
    """A cap on the rows that the features' statistics and examples come from."""
    rare_rows: Whole = 524_288
    """A cap on the further rows that are searched for features with few examples."""
    labels: Labels = Labels()
    """How features are named."""
    max_fvu: NonNegative | None = None
    """Fail if the held-out FVU is higher."""
    max_dead_fraction: Share | None = None
    """Fail if more latents are dead."""
    min_ce_recovered: Number | None = None
    """Fail if less of the cross-entropy is recovered."""

    @model_validator(mode="before")
    @classmethod
    def _first_crosscoded_is_data(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or (names := keys.get("crosscode")) is None:
            return keys
        if not isinstance(names, list) or len({str(name) for name in names}) < max(len(names), 2):
            raise ValueError("`crosscode` takes two or more different sites, such as [base/resid, tuned/resid]")
        if keys.get("data", names[0]) != names[0]:
            raise ValueError("give `data` or `crosscode`, not both")
        return ({} if keys.get("checkpoint") else {"architecture": "batchtopk"}) | keys | {"data": names[0]}

    @model_validator(mode="before")
    @classmethod
    def _cross_layer_is_batchtopk(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or not keys.get("cross_layer") or keys.get("checkpoint"):
            return keys
        return {"architecture": "batchtopk"} | keys

    @model_validator(mode="after")
    def _cross_layer_fits(self) -> Self:
        if not self.cross_layer:
            return self
        if (self.data, self.target) != self.cross_layer[0]:
            raise ValueError("write `cross_layer: true`, with sites that have a `*` as `data` and `target`")
        if self.architecture != "batchtopk" and not self.checkpoint:
            raise ValueError("a cross-layer transcoder trains as `architecture: batchtopk`; remove that key")
        for key in _NOT_ACROSS_LAYERS:
            if getattr(self, key) != SaeConfig.model_fields[key].default:
                raise ValueError(f"`{key}` is not offered for a cross-layer transcoder; remove it")
        return self

    @field_validator("data", mode="wrap")
    @classmethod
    def _one_message_for_data(cls, value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError("expected `set/site`, or a mapping from `set/site` to whole rows per batch") from None

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if isinstance(self.data, dict) and self.batch_size not in (None, sum(self.data.values())):
            raise ValueError(f"the quotas in `data` sum to {sum(self.data.values())}; remove `batch_size`")
        ranks = self.devices * self.cluster.nodes
        if (self.stated_batch_size or 0) % ranks and not self.split:
            raise ValueError(f"the batch of {self.stated_batch_size} rows must divide evenly among {ranks} devices")
        if self.split and user_code.is_reference(self.architecture):
            raise ValueError("`split` needs a built-in architecture, since `activate` takes all the latents; remove it")
        return self

    @model_validator(mode="after")
    def _trains_or_not(self) -> Self:
        unused = _ONLY_FOR_TRAINING if self.checkpoint else Conventions.model_fields.keys()
        if self.checkpoint and user_code.is_reference(self.architecture):  # it allows the checkpoint's own class
            unused = unused - {"architecture"}
        for key in sorted(key for key in unused & self.model_fields_set if getattr(self, key) is not None):
            raise ValueError(
                f"`{key}` has no effect {'beside' if self.checkpoint else 'without'} `checkpoint`; remove it"
            )
        return self

    @model_validator(mode="after")
    def _pairs_fit(self) -> Self:
        if self.crosscode and self.target:
            raise ValueError("give `target` or `crosscode`, not both")
        if self.skip and not self.target:
            raise ValueError("`skip` is for a transcoder; add `target`, or remove it")
        if self.standardize and (self.target or self.crosscode):
            raise ValueError("`standardize` is only for an SAE on one site; remove it")
        if self.kl_tokens and (self.target or self.crosscode or len(self.sources) > 1):
            raise ValueError("`kl_tokens` is only for an SAE on one site; remove it")
        if self.crosscode and self.eval_data:
            raise ValueError("a crosscoder takes no `eval_data`; judge it on other sites with `checkpoint`")
        if self.target and any(len({*self.paired(source)}) < 2 for source in (*self.sources, *self.eval_data)):
            raise ValueError("`target` is also an input; name another site, or remove it for an SAE")
        return self

    @property
    def sources(self) -> list[str]:
        """Those that a batch mixes. One that is paired stands for its partners too."""
        if isinstance(self.data, str):
            return [self.data]
        return sorted(self.data)

    @property
    def family(self) -> str:
        if self.target:
            return "cross-layer transcoder" if self.cross_layer else "transcoder"
        return "crosscoder" if self.crosscode else "SAE"

    def paired(self, source: str) -> list[str]:
        """The sites whose rows lie side by side for a source. A site of another set gets that set's target."""
        if self.cross_layer:
            return [site for sites in zip(*self.cross_layer, strict=True) for site in sites]
        if not self.target:
            return self.crosscode or [source]
        own, _, site = self.target.partition("/")
        is_within = any(each.partition("/")[0] == own for each in self.sources)
        return [source, f"{source.partition('/')[0]}/{site}" if is_within else self.target]

    def read_sites(self, source: str) -> list[str]:
        """Those of `paired` that its encoder reads."""
        if self.cross_layer:
            return [read for read, _ in self.cross_layer]
        return self.crosscode or [source]

    @property
    def layers(self) -> int:
        """How many have `latents` and `k` of their own."""
        return len(self.cross_layer) if self.cross_layer else 1

    @property
    def sites(self) -> list[str]:
        """All that it trains on, with the sources first."""
        return list(dict.fromkeys([*self.sources, *(site for each in self.sources for site in self.paired(each))]))

    def quotas(self, batch_size: int) -> dict[str, int]:
        """Rows per batch by source. `batch_size` is for a single source that is named without a quota."""
        if isinstance(self.data, str):
            return {self.data: batch_size}
        return dict(sorted(self.data.items()))

    @property
    def stated_batch_size(self) -> int | None:
        if not isinstance(self.data, dict):
            return self.batch_size
        return sum(self.data.values())

    def settings(self) -> dict[str, Any]:
        if self.checkpoint:
            keys = {"checkpoint", *Conventions.model_fields}
        else:
            keys = {"init_from", "kl_tokens", *Training.model_fields}
        return self.model_dump(
            mode="json", include={"data", "target", "crosscode", "cross_layer", *keys}, exclude_none=True
        )


_ONLY_FOR_TRAINING = {*Training.model_fields, "init_from", "on_new_data", "checkpoint_every", "devices", "cluster"}
_ONLY_FOR_TRAINING |= {"kl_tokens", "split", "tensorboard", "wandb"}


def default_rows(config: Training, rows_per_epoch: float) -> int:
    """One epoch, or up to eight for little data."""
    if config.rows or config.epochs:
        return config.rows or math.ceil((config.epochs or 1) * rows_per_epoch)
    return math.ceil(max(rows_per_epoch, min(_MOST_DEFAULT_EPOCHS * rows_per_epoch, _LEAST_ROWS)))


def default_batch_size(rows: int) -> int:
    """1,024, or less where that would leave under 256 steps."""
    return min(1024, max(32, 1 << (max(rows // 256, 1).bit_length() - 1)))
