"""The feature report, a sweep's comparison page, and pictures for the Dagster UI."""
