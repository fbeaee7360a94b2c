"""Building the page that compares a sweep's variants, or the layers."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import permutations
from typing import Any

from torch import Tensor

from sae_pipeline.analysis.details import ReportDetails, SweepDetails
from sae_pipeline.analysis.features.matching import SAME_FEATURE, nearest
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.web import pages, pictures

_MOST_SEEDS = 8
_TITLES = {"ce_recovered": "CE recovered", "output_change": "Change in the model's output"}
Panels = Callable[[int], list[Any]]
"""Makes so many axes to draw in."""


def reappearing_share(first: Tensor, second: Tensor) -> float:
    return float((nearest(Directions(first), Directions(second))[0] >= SAME_FEATURE).float().mean())


def is_on_front(row: dict[str, Any], rows: list[dict[str, Any]]) -> bool:
    """Whether no variant on the same data is at least as sparse and as faithful, and better in one of the two."""
    own = _place(row)
    rivals = (_place(other) for other in rows if _data(other) == _data(row))
    return not any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in rivals)


def _place(row: dict[str, Any]) -> tuple[float, float]:
    """L0 is rounded as shown, so that 31.99 is no sparser than 32."""
    return round(row["l0_typical"], 1), row["fvu_typical"]


def _data(row: dict[str, Any]) -> str:
    return json.dumps([row["swept"].get(key) for key in ("data", "target", "crosscode", "layer")])


def build_comparison(
    draft: Draft,
    variants: dict[str, dict[str, Any]],
    metrics: dict[str, dict[str, Any]],
    decoder: Callable[[str], Tensor],
    reports: dict[str, Artifact],
    all_layers: list[dict[str, Any]],
) -> None:
    """The variants' reports are linked into its folder, so that it works wherever it is opened or copied."""
    for name, report in reports.items():
        for file, record in report.manifest.files.items():
            if file != pages.LINKS:
                draft.link(report.checked(file, deep=False), f"{name}/{file}", record)
        pages.write_links(draft.folder / name, draft.key.split("/")[1], is_inside=True)
    by_setting = defaultdict(list)
    for name, values in variants.items():
        by_setting[_label(values, "seed")].append(name)
    stability = {}
    for setting, names in by_setting.items():
        if len(names) > 1:
            shares = [reappearing_share(*pair) for pair in permutations(map(decoder, names[:_MOST_SEEDS]), 2)]
            stability[setting or "all"] = sum(shares) / len(shares)
    rows = [{"name": name, "swept": values, **metrics[name]} for name, values in variants.items()]
    for row in rows:
        row["on_front"] = is_on_front(row, rows)
        row["dead"] = ReportDetails.of(reports[row["name"]]).dead
    layers = {values.get("layer") for values in variants.values()}
    by_layer = None not in layers and len(layers) > 1
    draw = _draw_layers if by_layer else _draw
    side_by_side = draw(rows, lambda count: pictures.panels(1, count, 4.4, 3.3)[1])
    side_by_side[0].figure.savefig(draft.folder / "preview.png")
    chart = pictures.as_svg(draw(rows, pictures.separate_panels))
    durable.write_json(draft.folder / "comparison.json", {"format": 1, "variants": rows, "reappearing": stability})
    values = {"name": draft.key.split("/")[1], "rows": rows, "stability": stability, "cosine": SAME_FEATURE}
    values |= {"layers": len(layers) * by_layer, "has_rivals": len(set(map(_data, rows))) < len(rows)}
    values["has_outliers"] = any(row["outlier_fraction"] for row in rows)
    values |= {"baseline": _baseline(rows), "all_layers": [(_label(each["swept"]), each) for each in all_layers]}
    site = pages.Site(draft.folder, draft.manifest.fingerprint[:12])
    site.write_page("sweep.html", ["sorting.js"], chart=chart, judged_on=_judged_on(rows), **values)
    SweepDetails(variants=len(rows), best_fvu=min(row["fvu"] for row in rows)).add_to(draft.manifest)


def _label(values: dict[str, Any], *without: str) -> str:
    shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return ", ".join(f"{key} {value}" for key, value in shown.items() if key not in without)


def _baseline(rows: list[dict[str, Any]]) -> tuple[str, str]:
    """One that all of them have."""
    return max(map(pictures.baseline, rows))


def _judged_on(rows: list[dict[str, Any]]) -> str:
    return " and ".join(sorted({pictures.SPLITS[row["split"]].lower() for row in rows}))


def _titles(rows: list[dict[str, Any]]) -> dict[str, str]:
    has_outliers = any(row["outlier_fraction"] for row in rows)
    fvu = f"FVU on {_judged_on(rows)} rows"
    return ({"fvu_typical": f"{fvu}, without outliers"} if has_outliers else {"fvu": fvu}) | _TITLES


def _draw_layers(rows: list[dict[str, Any]], panels: Panels) -> list[Any]:
    titles = _titles(rows) | {"dead": "Share of dead latents"}
    keys = [key for key in titles if any(key in row for row in rows)]
    axes = panels(len(keys))
    series = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["swept"]["layer"]):
        series[_label(row["swept"], "layer") or "Dictionary"].append(row)
    for each, key in zip(axes, keys, strict=True):
        for label, own in series.items():
            each.plot([row["swept"]["layer"] for row in own], [row.get(key) for row in own], marker="o", label=label)
        each.set_title(titles[key], loc="left", fontsize=10)
        each.set_xlabel("Layer")
        each.xaxis.get_major_locator().set_params(integer=True)
    if len(series) == 1 and "fvu" in titles:
        axes[0].plot(
            [row["swept"]["layer"] for row in own],
            [row[_baseline(rows)[0]] for row in own],
            ":.",
            color=pictures.GREY,
            label=_baseline(rows)[1],
        )
    if len(series) <= 12:
        axes[0].legend(fontsize=8, frameon=False)
    return axes


def _draw(rows: list[dict[str, Any]], panels: Panels) -> list[Any]:
    """Sparsity against fidelity."""
    titles = _titles(rows)
    rows = sorted(rows, key=_place)
    keys = [key for key in titles if any(key in row for row in rows)]
    axes = panels(len(keys))
    series = defaultdict(list)
    front = [row for row in rows if row["on_front"]]
    for row in rows:
        series[_label(row["swept"], "k", "coefficient") or "Dictionary"].append(row)

    def points(own: list[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
        return [row["l0_typical"] for row in own], [row.get(key, math.nan) for row in own]

    for each, key in zip(axes, keys, strict=True):
        for label, own in series.items():
            errors = [row.get(f"{key}_se", 0) for row in own]
            each.errorbar(*points(own, key), errors, marker="o", label=label, alpha=0.85)
        each.set_title(titles[key], loc="left", fontsize=10)
        each.set_xlabel("L0")
    axes[0].plot(*points(front, keys[0]), "o", markersize=12, fillstyle="none", color="black", label="unbeaten")
    if "fvu" in titles:
        axes[0].plot(*points(rows, _baseline(rows)[0]), ":.", color=pictures.GREY, label=_baseline(rows)[1])
    if len(series) <= 12:
        axes[0].legend(fontsize=8, frameon=False)
    return axes
