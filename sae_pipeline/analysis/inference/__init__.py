"""Using a trained SAE inside a live model."""
