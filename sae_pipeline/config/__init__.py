"""The project file: its schema, loading and sweeps."""
