"""Fault-injection drills: seeded faults against a running job. `docs/faults.md` describes the method."""
