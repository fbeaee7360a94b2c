"""`sae-pipeline train` and `diff`: a project file from the names of models and some data."""
