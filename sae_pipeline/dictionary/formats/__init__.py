"""Our checkpoints, and one reader for each other library's. Those give `Weights` in SAELens's layout."""
