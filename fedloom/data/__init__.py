"""Reading datasets, partitioning them among an experiment's clients, and the shared pool."""
