"""One module per kind of activation set, which gives it its shards and memmaps. `config/sets.py` lists them."""
