"""The public loaders, for other people's training loops."""
