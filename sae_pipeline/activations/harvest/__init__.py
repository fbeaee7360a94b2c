"""Running a model over a dataset, and keeping the rows at its sites."""
