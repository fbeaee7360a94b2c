"""The training step, its schedules, resuming, and training on several devices."""
