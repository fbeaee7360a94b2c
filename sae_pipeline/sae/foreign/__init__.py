"""Other libraries' checkpoints. Each reader gives `Weights` in SAELens's layout."""
