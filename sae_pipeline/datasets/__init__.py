"""Text and images as litdata datasets, with their readers and loaders."""
