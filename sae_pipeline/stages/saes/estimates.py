"""A training's rows, disk, memory and time, and those of its evaluation and report."""

from typing import NamedTuple

from sae_pipeline.activations.details import SiteRows
from sae_pipeline.analysis.details import ChatRequests
from sae_pipeline.config.labels import Labels
from sae_pipeline.config.saes import CHECKPOINT_SECONDS, SaeConfig, default_batch_size, default_rows
from sae_pipeline.dictionary.footprint import Footprint, check_fit, paired_widths, passes, together, weight_bytes
from sae_pipeline.engine.pipeline.stage import Estimate, Estimating
from sae_pipeline.stages.saes.asset import SaeAsset
from sae_pipeline.stages.sources.estimates import model_timing

_ROWS_JUDGED = 32768
"""After training: the held-out rows, and the check for repeated ones."""
_VOCABULARY = 50_000
"""Finding the promoted tokens costs as much as encoding this many rows."""
_FEATURE_BYTES = 1800
_LABEL_BYTES = 1100
_BYTES_PER_ROW = 8
_SECONDS_PER_FEATURE = 0.001
_SECONDS_PER_LABEL = 0.005


class Forecast(NamedTuple):
    """Of an SAE, or of its features."""

    latents: int
    timing: dict[str, float] | None = None
    """Seconds to `start`, and to `train` on and `encode` one row, if `plan` was asked to measure them."""


def _rows_of(site: str, asked: Estimating) -> SiteRows:
    rows: SiteRows = asked.earlier[f"memmaps/{site}"].forecast
    return rows


def _latents_of(key: str, asked: Estimating) -> int:
    forecast: Forecast | None = asked.earlier[key].forecast
    return forecast.latents if forecast else 0


def _ranks(node: SaeAsset) -> int:
    """Of its step."""
    together = node.trained_together
    return max(each.devices for each in together) * max(each.machines for each in together)


def _footprint(node: SaeAsset, asked: Estimating, room: int) -> Footprint | None:
    if not all(asked.earlier[f"memmaps/{site}"].forecast for site in node.config.sites):
        return None
    sizes = {site: _rows_of(site, asked).size() for site in node.config.sites}
    return Footprint.within(room, _ranks(node), node.config, sizes, asked.device().startswith("cuda"))


def _length(config: SaeConfig, asked: Estimating) -> tuple[int, dict[str, int]]:
    """The rows to train on, and a batch's quotas."""
    sizes = {}
    for source in config.sources:
        rows = _rows_of(source, asked)
        sizes[source] = rows.stream["rows"] if rows.stream else rows.counts["train"]
    batch_size = config.batch_size or default_batch_size(default_rows(config, sizes[config.sources[0]]))
    quotas = config.quotas(batch_size)
    batches_per_epoch = max(sizes[name] / quota for name, quota in quotas.items())
    return default_rows(config, batches_per_epoch * sum(quotas.values())), quotas


class _Pass(NamedTuple):
    first_sae: str
    """The model's time is counted once, for the SAE with this key."""
    memory: int


def _passes(node: SaeAsset, asked: Estimating, room: int) -> dict[str, _Pass]:
    """The pass that each SAE of the node's step trains in, by the SAE's key."""
    footprints = {}
    for each in node.trained_together:
        footprint = _footprint(each, asked, room) if each.key in asked.stale else None
        if footprint:
            footprints[each.key] = footprint
    devices = _ranks(node) if node.streamed else 1
    found: dict[str, _Pass] = {}
    for keys in passes(footprints, devices, room):
        memory = together({key: footprints[key] for key in keys}, devices)
        found |= dict.fromkeys(keys, _Pass(keys[0], memory))
    return found


def estimate_sae(node: SaeAsset, asked: Estimating) -> Estimate:
    from sae_pipeline.engine.hardware import room_on

    config = node.config
    device = asked.device()
    room = room_on(device, max(each.devices for each in node.trained_together), node.project.device_memory)
    footprint = _footprint(node, asked, room)
    if footprint is None:
        return Estimate(config.rows)
    rows, quotas = _length(config, asked)
    check_fit(node.where, footprint, device, room)
    widths = paired_widths(config, footprint.sources)
    question = (node.step, "passes")
    if question not in asked.timings:
        asked.timings[question] = _passes(node, asked, room)
    pass_by_sae = asked.timings[question]
    own_pass = pass_by_sae[node.key]
    latents = (config.latents or 8 * widths[0]) * config.layers
    seconds = None
    saved = 0
    timing = None
    if asked.measures:
        part = config.model_copy(update={"latents": max(latents // config.layers // footprint.parts, config.k)})
        timing = _timing(node, part, asked, widths, rows, sum(quotas.values()))
        timing["encode"] *= footprint.parts
        sharing_rows = 1 if footprint.parts > 1 else _ranks(node)
        held_out = sum(_rows_of(source, asked).counts["val"] for source in quotas)
        seconds = (
            2 * timing["start"] + timing["train"] * rows / sharing_rows + timing["encode"] * min(held_out, _ROWS_JUDGED)
        )
        model = _model_seconds(node, asked, rows, quotas)
        saved = int((seconds * len(node.trained_together) + model) // CHECKPOINT_SECONDS)
        seconds += model if node.key == own_pass.first_sae else 0
    if config.checkpoint_every:
        saved = (rows - 1) // (sum(quotas.values()) * config.accumulate * config.checkpoint_every)
    size = weight_bytes(config, widths) * (1 + min(saved, config.keep_checkpoints))
    estimate = Estimate(
        rows, size, widths[0], memory=own_pass.memory, seconds=seconds, forecast=Forecast(latents, timing)
    )
    if footprint.parts == 1:
        return estimate
    why = "" if config.split else ", since it does not fit on one"
    return estimate._replace(note=f"{node.key} is split by latents over {footprint.parts} devices{why}.")


def _timing(
    node: SaeAsset, config: SaeConfig, asked: Estimating, widths: tuple[int, ...], rows: int, batch_size: int
) -> dict[str, float]:
    from sae_pipeline.dictionary.training.timing import time_training

    alike = (
        config.architecture,
        config.latents,
        config.k,
        config.precision,
        config.family,
        config.skip,
        widths,
        batch_size,
    )
    if alike not in asked.timings:
        asked.timings[alike] = time_training(config, widths, rows, batch_size, node.project.root, asked.device())
    return dict(asked.timings[alike])


def _set_timing(node: SaeAsset, asked: Estimating, name: str) -> dict[str, float]:
    data = asked.earlier[f"datasets/{node.project.activations[name].dataset_name()}"]
    return model_timing(name, node.project, asked, (data.tokens or 0) / (data.rows or 1))


def _model_seconds(node: SaeAsset, asked: Estimating, rows: int, quotas: dict[str, int]) -> float:
    seconds = {}
    for source, quota in quotas.items():
        stream = _rows_of(source, asked).stream
        if stream:
            items = rows * quota / sum(quotas.values()) * stream["items"] / stream["rows"]
            for name in {site.partition("/")[0] for site in node.config.paired(source)}:
                timing = _set_timing(node, asked, name)
                seconds[name] = timing["load"] + timing["item"] * items / _ranks(node)
    return float(sum(seconds.values()))


def estimate_evaluation(node: SaeAsset, asked: Estimating) -> Estimate:
    forecast: Forecast | None = asked.earlier[node.key].forecast
    if not forecast or not forecast.timing:
        return Estimate()
    seconds = forecast.timing["start"]
    for source in node.config.sources:
        held_out = _rows_of(source, asked).counts["val"]
        seconds += forecast.timing["encode"] * min(held_out or node.config.eval_rows, node.config.eval_rows)
    # Clean, spliced and ablated, and for paired rows a pass that reads each input.
    runs = 3.5 + (len(node.config.crosscode or ()) or bool(node.config.target))
    for site in node.config.crosscode or node.config.sources:
        name = site.partition("/")[0]
        if node.project.activations[name].dataset_name():
            timing = _set_timing(node, asked, name)
            seconds += timing["load"] + runs * timing["whole"] * node.config.eval_items
    return Estimate(seconds=seconds)


def estimate_features(node: SaeAsset, asked: Estimating) -> Estimate:
    forecast: Forecast | None = asked.earlier[node.key].forecast
    if not forecast:
        return Estimate()
    config = node.config
    latents = forecast.latents
    stored = sum(asked.earlier[f"memmaps/{each}"].rows or 0 for each in config.sources)
    rows = min(stored, config.report_rows)
    size = round(_FEATURE_BYTES * latents + _BYTES_PER_ROW * rows)
    seconds = None
    if forecast.timing:
        sampled = rows if stored > rows else 0  # for the densities
        further = min(stored - rows, config.rare_rows) * ("topk" in config.architecture.split("_"))
        seconds = forecast.timing["encode"] * (rows + sampled + further + _VOCABULARY) + _SECONDS_PER_FEATURE * latents
        seconds += _output_score_seconds(node, asked, latents)
    return Estimate(size=size, seconds=seconds, forecast=Forecast(latents))


def _output_score_seconds(node: SaeAsset, asked: Estimating, latents: int) -> float:
    """One token's pass for each feature."""
    name = next(iter(node.config.sources)).partition("/")[0]
    dataset = node.project.datasets.get(node.project.activations[name].dataset_name() or "")
    context = getattr(dataset, "context", None)
    if not context or not node.config.eval_items or node.config.crosscode or node.config.cross_layer:
        return 0.0
    timing = _set_timing(node, asked, name)
    return float(timing["load"] + timing["whole"] * latents / context)


def estimate_labels(name: str, config: Labels, asked: Estimating) -> Estimate:
    """A chat model gets one request to write each label, and one to score it."""
    latents = _latents_of(f"features/{name}", asked)
    count = min(latents, config.max_features or latents) if config.url and config.generate else 0
    current = asked.identities.store.current(f"labels/{name}")
    if current and f"features/{name}" not in asked.stale and count:
        is_alike = all(current.manifest.config.get(key) == getattr(config, key) for key in ("model", "max_features"))
        unanswered = ChatRequests.of(current).unanswered
        if is_alike and unanswered is not None:
            count = unanswered
    seconds = _SECONDS_PER_LABEL * latents if asked.measures else None
    return Estimate(size=_LABEL_BYTES * latents, seconds=seconds, requests=2 * count)


def estimate_report(name: str, asked: Estimating) -> Estimate:
    features = asked.earlier[f"features/{name}"]
    seconds = _SECONDS_PER_FEATURE / 2 * _latents_of(f"features/{name}", asked) if asked.measures else None
    return Estimate(size=features.size, seconds=seconds)
