"""One file for each architecture. `config/architectures.py` lists them."""
