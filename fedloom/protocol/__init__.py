"""A job as the ledger stores it: its specification, its proposal and its status."""
