"""The page that compares two dictionaries on the same rows."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from sae_pipeline.analysis.evaluation.build import assess
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.features import tables
from sae_pipeline.analysis.features.matching import SAME_FEATURE
from sae_pipeline.analysis.features.pairing import pair_features
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError
from sae_pipeline.web import pages, pictures

RECORD = "comparison.json"
_PAIRS = 500
_ALONE = 25


class Side(NamedTuple):
    name: str
    sae: Sae
    labels: list[str | None] | None
    report: str | None = None
    """The address of this very version's report, as seen from the page."""


def build_pair_page(
    sides: list[Side],
    config: SaeConfig,
    source: Source,
    traces: dict[str, TracedRows | None],
    folder: Path,
    runtime: Runtime,
) -> dict[str, Any]:
    """`config` names the rows. Returns what it also writes to `comparison.json`."""
    (data,) = config.sources
    for side in sides:
        if side.sae.wiring != source.wiring and (side.sae.wiring.is_paired or source.wiring.is_paired):
            raise ConfigError(
                f"{side.name} is {side.sae.wiring}, and the rows are for {source.wiring}. Compare two alike."
            )
        if side.sae.wiring != source.wiring:
            raise ConfigError(
                f"{side.name} takes rows of width {side.sae.width}, and {data} has {source.train.width}. "
                "Compare two SAEs of one site."
            )
    metrics = [assess(side.sae, config, {data: source}, traces, runtime)[0] for side in sides]
    paired = pair_features(sides[0].sae, sides[1].sae, source.held_out, config.eval_rows)
    record = {"format": 1, "data": data, "matched": int(paired[0]["matched"].to_numpy().sum())}
    record |= {key: {"name": side.name, "metrics": own} for key, side, own in zip("ab", sides, metrics, strict=True)}
    folder.mkdir(parents=True, exist_ok=True)
    for key, table in zip("ab", paired, strict=True):
        tables.write(table, folder / f"{key}.parquet")
    durable.write_json(folder / RECORD, record)
    axes = pictures.separate_panels(2)
    for each, key, table in zip(axes, ("A", "B"), paired, strict=True):
        each.hist(table["cosine"].to_numpy().clip(0, 1), np.linspace(0, 1, 41), color=pictures.BLUE)
        each.axvline(SAME_FEATURE, color=pictures.GREY, linestyle=":")
        each.set_title(f"Latents of {key}, by cosine to their nearest", loc="left", fontsize=10)
    values = {"sides": sides, "metrics": metrics, "data": data, "matched": record["matched"], "cosine": SAME_FEATURE}
    values |= {"pairs": _densest(paired[0], True, _PAIRS), "alone": [_densest(each, False, _ALONE) for each in paired]}
    values["baseline"] = pictures.baseline(metrics[0])
    pages.Site(folder, "").write_page("pair.html", ["sorting.js"], chart=pictures.as_svg(axes), **values)
    return record


def _densest(table: pyarrow.Table, matched: bool, most: int) -> list[dict[str, Any]]:
    chosen = table.filter((table["matched"].to_numpy() == matched) & (matched | (table["density"].to_numpy() > 0)))
    return list(chosen.sort_by([("density", "descending")]).slice(0, most).to_pylist())
