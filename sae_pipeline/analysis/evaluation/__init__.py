"""Metrics of a trained SAE."""
