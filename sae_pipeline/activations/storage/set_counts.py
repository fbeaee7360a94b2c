"""The counts in the manifest of `shards/<set>`."""

from sae_pipeline.store.manifest import Manifest


def count_set(manifest: Manifest, computed: dict[str, int]) -> None:
    """Sites share their rows' places, so a set is counted as its largest site. `computed` has each site's new rows."""
    counts = (site["counts"] for site in manifest.details["sites"].values())
    manifest.counts = max(counts, key=lambda splits: sum(splits.values()))
    most = max(computed.values())
    manifest.work = {"computed": most, "reused": sum(manifest.counts.values()) - most}
