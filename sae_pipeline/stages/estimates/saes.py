"""A training's rows, disk, memory and time, and those of its evaluation and report."""

from typing import TYPE_CHECKING

from sae_pipeline.config.labels import Labels
from sae_pipeline.config.saes import CHECKPOINT_SECONDS, SaeConfig, default_batch_size, default_rows
from sae_pipeline.footprint import Footprint, check_fit, paired_widths, passes, stored_size, together, weight_bytes
from sae_pipeline.pipeline.stage import Estimate, Estimating
from sae_pipeline.stages.estimates.harvests import model_timing

if TYPE_CHECKING:
    from sae_pipeline.stages.saes import SaeNode

_ROWS_JUDGED = 32768
"""After training: the held-out rows, and the check for repeated ones."""
_VOCABULARY = 50_000
"""Finding the promoted tokens costs as much as encoding this many rows."""
_FEATURE_BYTES, _LABEL_BYTES, _BYTES_PER_ROW, _SECONDS_PER_FEATURE = 1800, 330, 8, 0.001


def _footprint(node: "SaeNode", asked: Estimating) -> Footprint | None:
    facts = {source: asked.earlier[f"memmaps/{source}"].facts for source in node.config.sites}
    if not all(facts.values()):
        return None
    sizes = {source: stored_size(each) for source, each in facts.items()}
    return Footprint.of(node.config, sizes, asked.device().startswith("cuda"))


def _length(config: SaeConfig, asked: Estimating) -> tuple[int, dict[str, int]]:
    """The rows to train on, and a batch's quotas."""
    facts = {source: asked.earlier[f"memmaps/{source}"].facts for source in config.sources}
    sizes = {
        name: each["stream"]["rows"] if "stream" in each else each["counts"]["train"] for name, each in facts.items()
    }
    quotas = config.quotas(config.batch_size or default_batch_size(default_rows(config, sizes[config.sources[0]])))
    return default_rows(
        config, max(sizes[name] / quota for name, quota in quotas.items()) * sum(quotas.values())
    ), quotas


def estimate_sae(node: "SaeNode", asked: Estimating) -> Estimate:
    from sae_pipeline.hardware import device_memory

    if (footprint := _footprint(node, asked)) is None:
        return Estimate(node.config.rows)
    config, device = node.config, asked.device()
    room, (rows, quotas) = node.project.device_memory or device_memory(device), _length(config, asked)
    check_fit(node.where, footprint, device, room)
    widths = paired_widths(config, footprint.sources)
    if (node.step, "passes") not in asked.timings:
        trained_together = {
            each.key: own
            for each in node.trained_together
            if each.key in asked.stale and (own := _footprint(each, asked))
        }
        groups = passes(
            trained_together,
            devices := max(each.devices for each in node.trained_together) if node.streamed else 1,
            room,
        )
        asked.timings[node.step, "passes"] = {
            key: (keys[0], memory)
            for keys in groups
            for memory in [together({k: trained_together[k] for k in keys}, devices)]
            for key in keys
        }
    first_of_pass, memory = asked.timings[node.step, "passes"][node.key]
    latents, seconds, saved = config.latents or 8 * widths[0], None, 0
    facts: dict[str, float] = {"latents": latents}
    if asked.measures:
        facts |= _timing(node, asked, widths, rows, sum(quotas.values()))
        held_out = sum(asked.earlier[f"memmaps/{source}"].facts["counts"]["val"] for source in quotas)
        seconds = (
            2 * facts["start"] + facts["train"] * rows / node.devices + facts["encode"] * min(held_out, _ROWS_JUDGED)
        )
        model = _model_seconds(node, asked, rows, quotas)
        saved = int((seconds * len(node.trained_together) + model) // CHECKPOINT_SECONDS)
        seconds += model if node.key == first_of_pass else 0
    if config.checkpoint_every:
        saved = (rows - 1) // (sum(quotas.values()) * config.accumulate * config.checkpoint_every)
    size = weight_bytes(config, widths) * (1 + min(saved, config.keep_checkpoints))
    return Estimate(rows, size, widths[0], memory=memory, seconds=seconds, facts=facts)


def _timing(
    node: "SaeNode", asked: Estimating, widths: tuple[int, ...], rows: int, batch_size: int
) -> dict[str, float]:
    from sae_pipeline.training.timing import time_training

    config = node.config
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


def _set_timing(node: "SaeNode", asked: Estimating, name: str) -> dict[str, float]:
    data = asked.earlier[f"datasets/{node.project.activations[name].dataset_name()}"]
    return model_timing(name, node.project, asked, (data.tokens or 0) / (data.rows or 1))


def _model_seconds(node: "SaeNode", asked: Estimating, rows: int, quotas: dict[str, int]) -> float:
    seconds = {}
    for source, quota in quotas.items():
        if stream := asked.earlier[f"memmaps/{source}"].facts.get("stream"):
            items = rows * quota / sum(quotas.values()) * stream["items"] / stream["rows"]
            for name in {site.partition("/")[0] for site in node.config.paired(source)}:
                timing = _set_timing(node, asked, name)
                seconds[name] = timing["load"] + timing["item"] * items / node.devices
    return float(sum(seconds.values()))


def estimate_evaluation(node: "SaeNode", asked: Estimating) -> Estimate:
    if not asked.measures or "encode" not in (facts := asked.earlier[node.key].facts):
        return Estimate()
    seconds = facts["start"]
    for source in node.config.sources:
        held_out = asked.earlier[f"memmaps/{source}"].facts["counts"]["val"]
        seconds += facts["encode"] * min(held_out or node.config.eval_rows, node.config.eval_rows)
    # Clean, spliced and ablated, and for paired rows a pass that reads each input.
    runs = 3.5 + (len(node.config.crosscode or ()) or bool(node.config.target))
    for site in node.config.crosscode or node.config.sources:
        if node.project.activations[name := site.partition("/")[0]].dataset_name():
            timing = _set_timing(node, asked, name)
            seconds += timing["load"] + runs * timing["whole"] * node.config.eval_items
    return Estimate(seconds=seconds)


def estimate_features(node: "SaeNode", asked: Estimating) -> Estimate:
    if not (facts := asked.earlier[node.key].facts):
        return Estimate()
    config, latents = node.config, facts["latents"]
    stored = sum(asked.earlier[f"memmaps/{each}"].rows or 0 for each in config.sources)
    rows = min(stored, config.report_rows)
    size, seconds = round(_FEATURE_BYTES * latents + _BYTES_PER_ROW * rows), None
    if "encode" in facts:
        further = min(stored - rows, config.rare_rows) * ("topk" in config.architecture.split("_"))
        seconds = facts["encode"] * (rows + further + _VOCABULARY) + _SECONDS_PER_FEATURE * latents
    return Estimate(size=size, seconds=seconds, facts={"latents": latents})


def estimate_labels(name: str, config: Labels, asked: Estimating) -> Estimate:
    """A chat model gets one request to write each label, and one to score it."""
    latents = asked.earlier[f"features/{name}"].facts.get("latents", 0)
    count = min(latents, config.max_features or latents) if config.url and config.generate else 0
    current = asked.identities.store.current(f"labels/{name}")
    if current and f"features/{name}" not in asked.stale and count:
        is_alike = all(current.manifest.config.get(key) == getattr(config, key) for key in ("model", "max_features"))
        count = current.details.get("unanswered", count) if is_alike else count
    seconds = _SECONDS_PER_FEATURE * latents if asked.measures else None
    return Estimate(size=_LABEL_BYTES * latents, seconds=seconds, requests=2 * count)


def estimate_report(name: str, asked: Estimating) -> Estimate:
    features = asked.earlier[f"features/{name}"]
    seconds = _SECONDS_PER_FEATURE / 2 * features.facts.get("latents", 0) if asked.measures else None
    return Estimate(size=features.size, seconds=seconds)
