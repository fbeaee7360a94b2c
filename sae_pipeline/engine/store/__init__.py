"""The artifact store: fingerprints, manifests, segments, locks and clean-up."""
