"""Shuffled, mixed batches of rows for training."""
