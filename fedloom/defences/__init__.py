"""Defences: each is a function from a round's `Candidates` to a `Ruling`. `docs/defence.md` shows how to write one."""

from fedloom.defences.interface import Candidates, DefenceFunction, Ruling

__all__ = ["Candidates", "DefenceFunction", "Ruling"]
