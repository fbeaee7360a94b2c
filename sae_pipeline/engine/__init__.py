"""What builds any asset: the store, inputs from outside it, the planner and the runner."""
