"""Which artifacts of earlier releases hold wrong results, and so are built again."""
