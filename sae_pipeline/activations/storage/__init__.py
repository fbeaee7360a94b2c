"""Rows on the disk: their formats, statistics and reader."""
