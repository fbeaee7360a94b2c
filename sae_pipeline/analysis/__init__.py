"""What is learned from a trained dictionary: its quality, its features and their labels, and its effect on a model."""
