"""Secure aggregation: filtering and averaging secret-shared updates. `docs/privacy.md` describes the protocol."""
