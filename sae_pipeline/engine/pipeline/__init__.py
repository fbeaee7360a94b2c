"""The graph of assets, and planning, building and cleaning it. Nothing here names a stage."""
