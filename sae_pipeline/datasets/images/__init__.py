"""Image files to square pictures."""
