"""What harvests and trainings will take, for `sae-pipeline plan`."""
