"""Copies of a store's finished versions at an fsspec URL."""
