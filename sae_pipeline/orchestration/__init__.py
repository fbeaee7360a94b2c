"""Running stages, and their Dagster assets, resources, checks, schedule and sensor."""
