"""An SAE's section of a model card. It quotes no local path, and no text of the data."""

import re
from typing import Any

from sae_pipeline.config.layers import inputs_and_targets
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.models.provenance import provenances

_METRICS = {
    "fvu": "Fraction of variance unexplained",
    "fvu_typical": "The same, without outlier rows",
    "pca_fvu": "The same for PCA, at this L0",
    "linear_fvu": "The same for the best linear map",
    "l0": "L0",
    "ce_clean": "Cross-entropy of the model",
    "ce_spliced": "Cross-entropy with the SAE spliced in",
    "ce_recovered": "Cross-entropy recovered, against ablation to the mean",
    "output_change": "Relative change in the model's output",
    "dead_fraction": "Share of latents that never fire on these rows",
}


def section(name: str, repository: str, sae: Sae, facts: dict[str, Any], limit: str | None) -> str:
    """`facts` has `metrics`, the `rows` of its training, `data` by source, and whether it has `examples`."""
    config = sae.config
    metrics = facts["metrics"]
    known = provenances(sae.metadata)
    skip = " and a skip" if config.skip else ""
    lines = [
        f"## {name}",
        "",
        f"A {config.architecture} sparse autoencoder with {sae.latents:,} latents, for rows of width {sae.width}."
        if not sae.wiring.is_paired
        else f"It is {sae.wiring}, with {sae.latents:,} {config.architecture} latents{skip}.",
    ]
    lines[-1] += f" It was trained on {facts['rows']:,} rows." if facts["rows"] else ""
    foreign = sae.metadata.get("foreign")
    if foreign:
        lines[-1] += (
            f" It comes from a checkpoint of {foreign['library']}, and the data below is what it was judged on."
        )
    sources = sae.metadata.get("sources", {})
    if sources:
        lines += ["", "| Model | Site | Data |", "|---|---|---|"]
    for source in sources:
        each = known.get(source)
        if each:
            commit = each.identity.rpartition("@")[2][:12] if "@" in each.identity else ""
            windows = f", in windows of {each.text['context']} tokens" if each.text else ""
            data = facts["data"].get(source) or f"Unpublished {each.kind}"
            model = f"{each.model}{commit and f' at {commit}'}"
            site = f"The {each.site.signal} of `{each.site.module}`"
            if not sae.wiring.reconstructs and _is_target(source, sae):
                site += " (the target)"
            lines.append(f"| {model} | {site} | {data}{windows} |")
        else:
            lines.append("| Not recorded | Not recorded | Imported activations |")
    if metrics:
        rows = f"{metrics['rows']:,} {'held-out' if metrics.get('split') == 'val' else 'training'} rows"
        lines += ["", f"| On {rows} | |", "|---|---|"]
        lines += [
            f"| {title} | {metrics[key]:.4g} |" for key, title in _METRICS.items() if metrics.get(key) is not None
        ]
    lines += [
        "",
        "```python",
        "from sae_pipeline import load_sae",
        "",
        f'sae = load_sae("hf://{repository}/{name}")',
        "```",
    ]
    if limit:
        lines += ["", limit]
    if not limit or not limit.startswith("SAELens cannot"):
        lines += [
            "",
            "```python",
            "from sae_lens import SAE",
            "",
            f'sae = SAE.from_pretrained("{repository}", "{name}")',
            "```",
        ]
    if facts["examples"]:
        lines += [
            "",
            f"`{name}/labels.parquet` has each feature's label, and `{name}/examples.parquet` text that it fires on.",
        ]
    return "\n".join(lines)


def merged(card: str | None, sections: dict[str, str], models: list[str]) -> str:
    """Each SAE's section replaces its earlier one. Whatever else the card says stays."""
    if card is None:
        base = "".join(f"- {model}\n" for model in models)
        card = f"---\nlibrary_name: saelens\ntags:\n- sparse-autoencoder\n{base and f'base_model:{chr(10)}{base}'}---\n"
        card += "\n# Sparse autoencoders\n"
    for name, text in sections.items():
        start = f"<!-- sae-pipeline: {name} -->"
        end = f"<!-- sae-pipeline: end of {name} -->"
        block = f"{start}\n{text}\n{end}"
        found = re.search(f"{re.escape(start)}.*{re.escape(end)}", card, re.DOTALL)
        if found:
            card = card[: found.start()] + block + card[found.end() :]
        else:
            card = f"{card}\n{block}\n"
    return card


def _is_target(source: str, sae: Sae) -> bool:
    return any(source in inputs_and_targets(sites)[1] for sites in sae.metadata["paired"].values())
