"""All that knows of earlier releases: what their artifacts stand for today, and which of them hold wrong rows.

Their manifests have format 1. Nothing of theirs is rewritten: an asset gets today's format when it is next built.
"""

from sae_pipeline.migration.faults import known_fault
from sae_pipeline.migration.fingerprints import restated
from sae_pipeline.migration.folders import folder_identity

__all__ = ["folder_identity", "known_fault", "restated"]
