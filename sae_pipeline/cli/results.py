"""What a build prints at its end."""

from pathlib import Path
from typing import Any

from sae_pipeline.analysis.details import CrosscoderDetails, StudyDetails
from sae_pipeline.config.project import Project
from sae_pipeline.dictionary.details import SaeHistory
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.store import Store
from sae_pipeline.models.tokens import printable


def print_results(project: Project, built: dict[str, Path]) -> None:
    store = Store(project.store_path)
    for name in (name for name in project.saes if f"saes/{name}" in built):
        sae = store.require(f"saes/{name}")
        metrics = Measured.of(store.require(f"evals/{name}") if f"evals/{name}" in built else sae).metrics
        if "linear_fvu" in metrics:
            baseline = f"linear map {metrics['linear_fvu']:.3f}"
        else:
            baseline = f"PCA {metrics['pca_fvu']:.3f}"
        fvu = metrics["fvu"]
        split = "held-out" if sae.manifest.counts["val"] else "training"
        print(f"\n{name}: {split} FVU {fvu:.3f} ({baseline}) at L0 {metrics['l0']:.0f}")
        typical = metrics.get("fvu_typical", fvu)
        if abs(typical - fvu) > 0.1 * fvu:
            print(f"  without outlier rows, FVU is {typical:.3f}")
        if project.saes[name].crosscode and f"features/{name}" in built:
            details = CrosscoderDetails.of(store.require(f"features/{name}"))
            own = ", ".join(f"{count:,} only in {site}" for site, count in details.own_features.items())
            print(f"  features: {own}; latent scaling refutes {details.artefacts:,} more")
        changes = SaeHistory.of(sae).changes
        if changes:
            counts = (f"{count:,} {what}" for what, count in changes.items() if count and what != "shifted")
            print(f"  since the version before: {', '.join(counts)}")
        print(f"  checkpoint: {built[f'saes/{name}']}")
        report = built.get(f"reports/{name}")
        if report:
            print(f"  report:     {report / 'index.html'}")
    for name in project.sweeps:
        metrics = Measured.of(store.require(f"evals/{name}")).metrics if f"evals/{name}" in built else {}
        if "ce_spliced" in metrics:
            before = metrics["ce_clean"]
            after = metrics["ce_spliced"]
            print(
                f"\n{name}: with every layer's transcoder in place, cross-entropy goes from {before:.2f} to {after:.2f}"
            )
        if f"reports/{name}" in built:
            print(f"\n{name}: all are compared in {built[f'reports/{name}'] / 'index.html'}")
    for name in (name for name in project.studies if f"studies/{name}" in built):
        study = StudyDetails.of(store.require(f"studies/{name}"))
        found = f"{study.confirmed} of {study.tested} patterns held" if study.confirmed else "nothing found"
        print(f"\n{name}: {found}, in {study.documents:,} documents")
        for finding in study.strongest:
            print(f"  {printable(finding)}")
        print(f"  study: {built[f'studies/{name}'] / 'index.html'}")
    for name in (name for name in project.circuits if f"circuits/{name}" in built):
        print(f"\n{name}: {circuit_scores(Measured.of(store.require(f'circuits/{name}')).metrics)}")
        print(f"  circuit: {built[f'circuits/{name}'] / 'index.html'}")


def circuit_scores(metrics: dict[str, Any]) -> str:
    keys = ("replacement", "completeness", "faithfulness")
    return ", ".join(f"{key} {metrics[key]:.2f}" for key in keys if metrics.get(key) is not None)
