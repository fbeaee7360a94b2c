"""SAEs, transcoders and crosscoders: their architectures, their files and their training."""
