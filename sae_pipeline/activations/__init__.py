"""Rows of activations: harvested or imported, stored, and served in batches."""
