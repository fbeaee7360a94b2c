"""Filling in the manifest of `shards/<set>`."""

from sae_pipeline.activations.details import SetDetails
from sae_pipeline.engine.store.manifest import Manifest


def describe_set(manifest: Manifest, details: SetDetails, computed: dict[str, int]) -> None:
    """Sites share their rows' places, so a set is counted as its largest site. `computed` has each site's new rows."""
    details.add_to(manifest)
    counts = (site.counts for site in details.sites.values())
    manifest.counts = max(counts, key=lambda splits: sum(splits.values()))
    most = max(computed.values())
    manifest.work = {"computed": most, "reused": sum(manifest.counts.values()) - most}
