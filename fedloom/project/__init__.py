"""The commands for a user's own project: `init`, `check` and `predict`."""
