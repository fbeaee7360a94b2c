"""What the artifacts of earlier releases stand for today. `stages/known_faults/` says which of them are wrong.

Their manifests have format 1. Nothing of theirs is rewritten: an asset gets today's format when it is next built.
"""

from sae_pipeline.engine.migration.fingerprints import restated
from sae_pipeline.engine.migration.folders import folder_identity

__all__ = ["folder_identity", "restated"]
