"""The checks of an SAE's asset. Each gives a warning, and stops nothing."""

from sae_pipeline.dictionary.details import SaeDoubts, Trained
from sae_pipeline.engine.pipeline.checks import Check, Verdict
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.manifest import Manifest

L0_TOLERANCE = 0.1


def _worth_continuing(manifest: Manifest) -> Verdict:
    advice = SaeDoubts.of(manifest).retraining_is_better
    return not advice, advice or "Nothing calls for retraining"


def _fits_site(manifest: Manifest) -> Verdict:
    doubts = SaeDoubts.of(manifest).doubts
    return not doubts, " ".join(doubts).removesuffix(".") or "Nothing suggests that it is for other rows"


def _beats_pca(manifest: Manifest) -> Verdict:
    fvu, pca = (Measured.of(manifest).metrics[key] for key in ("fvu", "pca_fvu"))
    advice = "" if fvu < pca else ". Train on more rows, or lower `k`"
    return fvu < pca, f"FVU {fvu:.4f}, against {pca:.4f} for PCA{advice}"


def _beats_linear_map(manifest: Manifest) -> Verdict:
    fvu, linear = (Measured.of(manifest).metrics[key] for key in ("fvu", "linear_fvu"))
    remedy = "raise `k`" if manifest.config.get("skip") else "set `skip: true`"
    advice = "" if fvu < linear else f". Train on more rows, or {remedy}"
    return fvu < linear, f"FVU {fvu:.4f}, against {linear:.4f} for the best linear map{advice}"


def _l0_near_k(manifest: Manifest) -> Verdict:
    metrics = Measured.of(manifest).metrics
    k = manifest.config["k"] * len(manifest.config.get("cross_layer") or [None])
    l0 = metrics.get("l0_typical", metrics["l0"])
    without = " without outliers" if metrics.get("outlier_fraction") else ""
    others = SaeDoubts.of(manifest).l0_without_repeats
    if others is None:
        others = l0
    aside = "" if others == l0 else f" ({others:.1f} without the row that is repeated)"
    found = f"{'Held-out' if manifest.counts['val'] else 'Training'} L0 is {l0:.1f}{without}{aside}, and k is {k}"
    epochs = Trained.of(manifest).training.rows / max(manifest.counts["train"], 1)
    if l0 > (1 + L0_TOLERANCE) * k and epochs >= 2 and manifest.counts["val"]:
        found += f". It saw each training row {epochs:.0f} times, and new rows take more latents: add data"
    return max(abs(l0 - k), abs(others - k)) <= L0_TOLERANCE * k, found


WORTH_CONTINUING = Check("worth_continuing", "Too little has changed to need retraining.", _worth_continuing, "warn")
FITS_SITE = Check("fits_site", "Nothing suggests that it is for other rows.", _fits_site, "warn")
BEATS_PCA = Check("beats_pca", "Held-out FVU is below PCA's at the same L0.", _beats_pca, "warn")
BEATS_LINEAR_MAP = Check("beats_linear_map", "Held-out FVU is below the best linear map's.", _beats_linear_map, "warn")
L0_NEAR_K = Check("l0_near_k", "Held-out L0 is within 10% of k.", _l0_near_k, "warn")
