"""About how much memory training takes, and which SAEs fit on the devices together."""

from collections.abc import Mapping
from typing import NamedTuple

from sae_pipeline.activations.details import SiteSize
from sae_pipeline.config import user_code
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.errors import DeviceMemoryError

_LIBRARIES = 850_000_000
"""torch and the compiled kernels on a CPU; the context and workspaces on a GPU."""
_LEAST_MODEL_WORKSPACE = 250_000_000
_GPU_BATCH_POSITIONS = 16384
"""A model's batch on a GPU has about this many positions."""
_WIDTHS_IN_A_BLOCK = 20
"""For each position, a transformer block holds about this many times its width."""
_SHARE_TO_FILL = 0.85
"""Of a device's memory, when SAEs are packed into a pass. The rest is for fragmentation and a low estimate."""
_DOUBT = 1.2
"""An estimate may be this much too high, and must not refuse what would fit."""


def model_memory(model_bytes: int) -> int:
    """Of a harvest."""
    return _LIBRARIES + _LEAST_MODEL_WORKSPACE + model_bytes


def paired_widths(config: SaeConfig, sizes: Mapping[str, SiteSize]) -> tuple[int, ...]:
    """The widest stands in for a site that is not known."""
    widest = SiteSize(max(size.width for size in sizes.values()))
    return tuple(sizes.get(site, widest).width for site in config.paired(config.sources[0]))


def weight_bytes(config: SaeConfig, widths: tuple[int, ...]) -> int:
    skip = widths[0] * widths[-1] if config.skip else 0
    if config.cross_layer:  # each layer has an encoder, and a decoder for itself and each later layer
        blocks = config.layers + config.layers * (config.layers + 1) // 2
        return 4 * ((config.latents or 8 * widths[0]) * widths[0] * blocks + config.layers * skip)
    return 4 * ((config.latents or 8 * widths[0]) * sum(widths) * (1 if config.target else 2) + skip)


class Footprint(NamedTuple):
    kept: int
    """For as long as the SAE trains."""
    passing: int
    """During a step, or while it starts or writes a checkpoint. SAEs on one device take turns."""
    sources: Mapping[str, SiteSize]
    on_gpu: bool = False
    parts: int = 1
    """The devices that its latents are split over. The bytes are those of each."""

    @classmethod
    def within(
        cls, room: int, ranks: int, config: SaeConfig, sources: Mapping[str, SiteSize], on_gpu: bool
    ) -> "Footprint":
        """Split over the ranks if the settings say so, or if it would crowd a device with that much room."""
        whole = cls.of(config, sources, on_gpu)
        is_crowded = together({"": whole}) > _SHARE_TO_FILL * room and not user_code.is_reference(config.architecture)
        return cls.of(config, sources, on_gpu, ranks) if config.split or is_crowded else whole

    @classmethod
    def of(cls, config: SaeConfig, sources: Mapping[str, SiteSize], on_gpu: bool, parts: int = 1) -> "Footprint":
        widths = paired_widths(config, sources)
        width = max(widths) if config.target else sum(widths)
        width *= config.layers
        rows = config.stated_batch_size or 1024
        latents = -(-(config.latents or 8 * widths[0]) // parts)
        weights = weight_bytes(config.model_copy(update={"latents": latents}), widths)
        is_streamed = any(size.round_bytes for size in sources.values())
        sharing_rows = 1 if is_streamed or parts > 1 else config.devices * config.cluster.nodes
        rows //= sharing_rows
        whitening = 4 * width * (width // config.layers)
        kept = 3 * weights + 4 * width * 8192 + whitening  # with Adam's moments and the calibration rows
        step = 48 * rows * width + (16 if user_code.is_reference(config.architecture) else 4 * on_gpu) * rows * latents
        # Only the kernels of a CPU can take a step without forming the whole gradient.
        step += weights if on_gpu or config.clip or sharing_rows > 1 else 0
        written = weights * 3 if config.cross_layer else weights * 3 // 2  # as it is loaded, its decoder is a rectangle
        copied = weights
        if parts > 1:  # parts are joined on the disk
            written = copied = 0
        if on_gpu:  # it also has weights in bfloat16, and its CUDA graph holds on to the step's memory
            return cls(kept + weights // 2 + step, copied, sources, on_gpu, parts)
        return cls(kept, max(step, written, 12 * width * 32768), sources, on_gpu, parts)


def spread(footprints: Mapping[str, Footprint], devices: int) -> list[list[str]]:
    """Each device's SAEs. The largest go first, each to the emptiest device. A split one is on all."""
    split = sorted(key for key, footprint in footprints.items() if footprint.parts > 1)
    shares = [list(split) for _ in range(devices)]
    loads = [0] * devices
    for key in sorted((key for key in footprints if key not in split), key=lambda key: -footprints[key].kept):
        emptiest = loads.index(min(loads))
        shares[emptiest].append(key)
        loads[emptiest] += footprints[key].kept
    return shares


def _model_workspace(sites: list[SiteSize], on_gpu: bool) -> int:
    """A batch's values within one block, and its copy of every site until the last is reached. Both in float32."""
    widths = [site.width for site in sites]
    on_the_gpu = 4 * _GPU_BATCH_POSITIONS * (_WIDTHS_IN_A_BLOCK * min(widths) + sum(widths))
    return _LEAST_MODEL_WORKSPACE + (on_the_gpu if on_gpu else 0)


def together(footprints: Mapping[str, Footprint], devices: int = 1) -> int:
    """On the fullest device. Each has a copy of the models, and the current round of every site."""
    sizes = {name: size for each in footprints.values() for name, size in each.sources.items()}
    on_gpu = any(each.on_gpu for each in footprints.values())
    by_set: dict[str, list[SiteSize]] = {}
    for name, size in sizes.items():
        if size.round_bytes:
            by_set.setdefault(name.partition("/")[0], []).append(size)
    models = {name: own[0].model_bytes + _model_workspace(own, on_gpu) for name, own in by_set.items()}
    kept = max(sum(footprints[key].kept for key in share) for share in spread(footprints, devices))
    shared = _LIBRARIES + sum(models.values()) + sum(size.round_bytes for size in sizes.values())
    return shared + kept + max(each.passing for each in footprints.values())


def passes(footprints: Mapping[str, Footprint], devices: int, room: int) -> list[list[str]]:
    """First fit, largest first, with the SAEs of one site side by side."""
    found: list[list[str]] = []
    usable = _SHARE_TO_FILL * room
    for key in sorted(footprints, key=lambda key: (-footprints[key].kept, sorted(footprints[key].sources))):
        with_room = (keys for keys in found if together({at: footprints[at] for at in (*keys, key)}, devices) <= usable)
        keys = next(with_room, None)
        if keys is None:
            keys = []
            found.append(keys)
        keys.append(key)
    return found


def check_fit(where: str, footprint: Footprint, device: str, room: int) -> None:
    needed = together({where: footprint})
    if needed <= _DOUBT * room:
        return
    each = f" on each of {footprint.parts} devices" if footprint.parts > 1 else ""
    sizes = footprint.sources.values()
    smaller = "Lower `latents`, or `batch_size` with `accumulate` to make up for it, or split it over more `devices`"
    fixes = {
        smaller: footprint.kept + footprint.passing,
        "Lower the set's `round_rows`": sum(size.round_bytes for size in sizes),
        "Give the set `precision: bfloat16` or `device_map: auto`": max(size.model_bytes for size in sizes),
    }
    raise DeviceMemoryError(
        f"{where} needs about {format_bytes(needed)} of memory{each}, and {device} has {format_bytes(room)}. "
        f"{max(fixes, key=fixes.__getitem__)}. `compute.device_memory_gb` overrides what the device reports."
    )
