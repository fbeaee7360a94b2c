"""Rows that another tool made, in array files or tars."""
