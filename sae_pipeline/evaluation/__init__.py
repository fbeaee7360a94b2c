"""Metrics of a trained SAE, and using one on a model or a data set."""
