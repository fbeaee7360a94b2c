"""The built-in labels for text: what a feature's strongest examples share."""
