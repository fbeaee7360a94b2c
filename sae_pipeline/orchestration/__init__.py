"""The pipeline as Dagster assets, resources, checks, a schedule and a sensor. Nothing here names a stage."""
