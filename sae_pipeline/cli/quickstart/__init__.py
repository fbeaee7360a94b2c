"""`sae-pipeline train`, `diff` and `explain`: a project file from the names of models and some data."""
