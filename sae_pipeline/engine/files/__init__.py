"""Listing and hashing raw files. Nothing here imports torch."""
