"""Choosing which features to steer with, and how hard."""
