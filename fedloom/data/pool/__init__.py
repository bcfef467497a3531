"""The shared pool: a small fraction of each client's samples, on which every client trains."""
