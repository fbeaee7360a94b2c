"""One module per kind of activation set, which gives it its shards and memmaps."""
