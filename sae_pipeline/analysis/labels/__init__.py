"""Naming features, and scoring the names on examples that their maker has not seen."""
