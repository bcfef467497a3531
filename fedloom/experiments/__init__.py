"""Experiments on one machine or a cluster: `simulate`, `run`, sweeps, attacks and the Paillier baseline.

The modules at this level are shared by `simulate` and `run`: setting up a job, and writing its output directory.
"""
