"""Where the first release's example imported `Attached` from."""

from sae_pipeline.inference.attach import Attached

__all__ = ["Attached"]
