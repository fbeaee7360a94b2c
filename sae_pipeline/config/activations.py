"""Sets of activations that are harvested from a model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from sae_pipeline.config import user_code
from sae_pipeline.config.cluster import Cluster
from sae_pipeline.config.datasets import Dataset
from sae_pipeline.config.fields import (
    Axis,
    Count,
    Name,
    NonNegative,
    Number,
    OneOrMany,
    Positive,
    Section,
    Text,
    Whole,
)
from sae_pipeline.config.layers import parse_layers
from sae_pipeline.config.set_section import SetSection, StorageType
from sae_pipeline.errors import ConfigError, suggest

PIXELS = "pixels"
Precision = Literal["auto", "float32", "bfloat16"]
Signal = Literal["output", "input", "diff", "residual", "normalized"]
Role = Literal["template", "system", "user", "assistant", "tool"]
ROLES: tuple[str, ...] = get_args(Role)
"""A token's role is stored as its place here. `template` is what the chat template puts around the turns."""
STREAM_ROWS = 65_536
"""The default size of a streamed set's holdout, sample and round."""
_FEWEST_TOKENS_READ = 1 << 16


class Site(Section):
    module: Text
    """The module's name, as `sae-pipeline sites MODEL` lists it."""
    signal: Signal = "output"
    """`diff` is output minus input. `residual` is an input whose edits also reach the stream that passes the module
    by. `normalized` is what a norm computes before its gain."""
    channel_axis: Axis | None = None
    """The axis that becomes a row. Found from the tensor's shape when unset."""
    batch_axis: Whole | None = None
    """The axis that counts items: 0 when unset, and 1 for a module that takes [positions, batch, width]."""
    stream: Literal["image", "text"] | None = None
    """For a block that carries both, as in Flux and SD3. The image when unset."""

    @model_validator(mode="before")
    @classmethod
    def _from_module_name(cls, data: Any) -> Any:
        if not isinstance(data, str | int | float):
            return data
        return {"module": data}


class HarvestedSet(SetSection):
    OUTSIDE_RESULT = frozenset(
        {
            "dataset",
            "model",
            "revision",
            "weights",
            "batch_size",
            "device_map",
            "max_memory",
            "devices",
            "cluster",
            "layers",
            "cache",
        }
    )

    dataset: Name
    """The dataset that is run through the model."""
    model: Text
    """A hub name, a folder, `module:factory` for your own model, or `pixels`."""
    sites: Annotated[dict[Name, Site], Field(min_length=1)]
    """Where rows are taken. All sites are captured in one pass."""
    layers: Annotated[list[int], BeforeValidator(parse_layers)] | None = None
    """Such as `0-25` or `[6, 12]`. A site with `*` in its module becomes `<site>_<layer>` for each."""
    cache: bool = True
    """False runs the model during training, and stores only the holdout and a sample."""
    sample_rows: Count | None = None
    """With `cache: false`: the training rows stored for statistics, initial weights and reports. 65,536 when unset."""
    round_rows: Count | None = None
    """With `cache: false`: about how many rows are computed and shuffled at a time. 65,536 when unset."""
    revision: Text | None = None
    """The model's hub revision."""
    weights: Text | None = None
    """A safetensors or state-dict file for `module:factory`."""
    model_args: dict[str, JsonValue] | None = None
    """Keyword arguments for `module:factory`."""
    max_rows: Annotated[Count, Field(ge=2)] | None = None
    """A cap on each site's rows, both splits together."""
    max_val_rows: Count = 262_144
    """A cap on each site's held-out rows."""
    precision: Precision = "auto"
    """What the model computes in."""
    dtype: StorageType = "auto"
    """What rows are stored as. `auto` takes for each site the smallest type that holds its rows."""
    positions: Literal["tokens", "patches", "class", "pooled"] = "tokens"
    """Every token or patch, the class token, or one vector for each document or picture."""
    prompt: str | None = None
    """What a sentence embedder gets in front of each text, in place of the prompt that its files name."""
    sample_positions: Count | None = None
    """Keep only this many positions per item, drawn with `seed`."""
    keep: Annotated[list[Literal["first", "special", "padding"]], OneOrMany] = []
    """Positions that are otherwise left out: position 0, other special tokens, padding."""
    roles: Annotated[list[Role], OneOrMany, Field(min_length=1)] | None = None
    """Chat: the turns whose tokens become rows. All when unset."""
    seed: Whole = 0
    """Seeds sampled positions and diffusion noise."""
    resolution: Count | None = None
    """Which of the dataset's resolutions to use: by default the model's own, else the first."""
    image_mean: Annotated[list[Number], Field(min_length=3, max_length=3)] | None = None
    """Per-channel mean of pixels in [0, 1], in place of the model's own."""
    image_std: Annotated[list[Positive], Field(min_length=3, max_length=3)] | None = None
    """Per-channel deviation, in place of the model's own."""
    patch_size: Count | None = None
    """The side of a patch for `model: pixels`; 8 when unset."""
    timesteps: Annotated[list[Whole], OneOrMany, Field(min_length=1)] | None = None
    """Diffusion on images: the timesteps that each image is noised to."""
    steps: Annotated[list[Whole], OneOrMany, Field(min_length=1)] | None = None
    """Diffusion on prompts: the denoising steps to keep, counted from 0. All when unset."""
    inference_steps: Count | None = None
    """Diffusion on prompts: the pipeline's number of steps; 20 when unset."""
    guidance_scale: NonNegative | None = None
    """Diffusion on prompts: the pipeline's own default when unset."""
    batch_size: Count | None = None
    """Items per forward pass."""
    device_map: Text | dict[str, int | str] | None = None
    """Spreads a large model over devices, as in `from_pretrained`."""
    max_memory: dict[int | str, int | str] | None = None
    """Memory limits per device for `device_map`."""
    devices: Count = 1
    """Use this many devices at once. With `device_map`, how many the model is spread over."""
    cluster: Cluster = Cluster()
    """Several machines. Each harvests a part of a stored set, or computes its share of a streamed set's rounds."""
    keep_shards: bool = True
    """False writes rows straight to the memmaps, which halves the disk use."""

    @model_validator(mode="before")
    @classmethod
    def _pixels_need_no_site(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("model") == PIXELS and not data.get("sites"):
            return {**data, "sites": {"patches": "patches"}}
        return data

    @model_validator(mode="before")
    @classmethod
    def _a_stream_stores_little(cls, data: Any) -> Any:
        is_streamed = isinstance(data, dict) and data.get("cache") is False
        if not is_streamed:
            return data
        return {"max_val_rows": STREAM_ROWS, "keep_shards": False, **data}

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        starred = [name for name, site in self.sites.items() if "*" in site.module]
        if starred and not self.layers:
            raise ValueError(f"the site {starred[0]} has a `*`; add `layers`, such as 0-11 or [6, 12]")
        if self.layers and not starred:
            raise ValueError("`layers` fills the `*` of a site such as `model.layers.*`, and no site has one")
        if self.cache and (self.sample_rows or self.round_rows):
            raise ValueError("`sample_rows` and `round_rows` need `cache: false`")
        if (self.weights or self.model_args) and not user_code.is_reference(self.model):
            raise ValueError("`weights` and `model_args` need `model: module:factory`")
        if self.device_map and not self.cache and self.cluster.nodes > 1:
            raise ValueError("a streamed model is spread by `device_map` or copied by `cluster`, not both")
        if self.patch_size and self.model != PIXELS:
            raise ValueError("`patch_size` is only for `model: pixels`")
        if self.sample_positions and self.positions in ("class", "pooled"):
            raise ValueError(f"`positions: {self.positions}` gives one row per item; remove `sample_positions`")
        if self.prompt is not None and self.positions != "pooled":
            raise ValueError("`prompt` is for a sentence embedder; add `positions: pooled`")
        if self.roles and self.positions == "class":
            raise ValueError("`positions: class` gives one row per conversation; remove `roles`")
        if self.steps and max(self.steps) >= (self.inference_steps or 20):
            raise ValueError(f"`steps` count from 0, so they must be below {self.inference_steps or 20}")
        return self

    @property
    def memory_limits(self) -> dict[int | str, int | str] | None:
        """`max_memory` as accelerate wants it, with GPUs as integers."""
        limits = (self.max_memory or {}).items()
        return {int(device) if str(device).isdigit() else device: size for device, size in limits} or None

    @property
    def leased_devices(self) -> int:
        """0 for all, which is what a `device_map` takes that names none."""
        if not self.device_map or self.devices > 1:
            return self.devices
        if isinstance(self.device_map, dict):
            named = list(self.device_map.values())
        else:
            named = list(self.max_memory or ())
        return len({str(each).removeprefix("cuda:") for each in named} - {"cpu", "disk", "mps"})

    @property
    def is_streamed(self) -> bool:
        return not self.cache

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self.cache else {"cache": False})

    def families(self) -> dict[str, dict[int, str]]:
        layers = self.layers or ()
        return {name: {at: f"{name}_{at}" for at in layers} for name, site in self.sites.items() if "*" in site.module}

    def expanded(self, where: str) -> Self:
        families = self.families()
        sites = {}
        for name, site in self.sites.items():
            for layer, own in families.get(name, {0: name}).items():
                if own in sites:
                    raise ConfigError(f"{where}.sites.{own}: a layer of another site has this name too. Rename one.")
                sites[own] = site.model_copy(update={"module": site.module.replace("*", str(layer))})
        return self.model_copy(update={"sites": sites, "layers": None})

    @property
    def is_pretrained(self) -> bool:
        return self.model != PIXELS and not user_code.is_reference(self.model)

    @property
    def states_pixels(self) -> bool:
        """The project file says how pixels are normalized, in place of the model's files."""
        return bool(self.image_mean or self.image_std)

    def takes_documents(self, kind: str) -> bool:
        """Whether a dataset of that kind gives it one row for each document, however many windows that has."""
        return kind == "text" and self.positions in ("class", "pooled")

    def tokens_needed(self, context: int) -> int | None:
        """How much of a corpus `max_rows` is drawn from. A power of two, so that a small change reads no more."""
        if self.max_rows is None:
            return None
        per_window = 1 if self.positions in ("class", "pooled") else min(self.sample_positions or context, context)
        margin = 16 if self.roles else 2  # not every token becomes a row
        return max(_FEWEST_TOKENS_READ, 1 << (margin * self.max_rows * context // per_window - 1).bit_length())

    def dataset_name(self) -> str:
        return self.dataset

    def check_references(self, where: str, datasets: Mapping[str, Dataset]) -> None:
        dataset = datasets.get(self.dataset)
        if dataset is None:
            hint = suggest(self.dataset, datasets)
            raise ConfigError(f"{where}.dataset: there is no dataset {self.dataset!r}. {hint}")
        if self.model == PIXELS and not dataset.image_sizes():
            raise ConfigError(
                f"{where}.model: `pixels` needs a dataset of images, and {self.dataset} is {dataset.kind}."
            )
        for other in get_args(Dataset):
            for key in other.HARVEST_KEYS:
                if getattr(self, key) is not None and key not in dataset.HARVEST_KEYS:
                    (needed,) = get_args(other.model_fields["kind"].annotation)
                    raise ConfigError(f"{where}.{key}: only for a dataset of {needed}, not {dataset.kind}. Remove it.")
