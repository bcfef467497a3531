"""Differential privacy: DP-SGD and each node's privacy account. Only `accounting` imports Opacus."""
