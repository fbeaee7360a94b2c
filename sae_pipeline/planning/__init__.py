"""File scans, and what is out of date and why. Nothing here imports torch."""
