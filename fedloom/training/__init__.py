"""Everything that runs a model: local training, evaluation, update validation and DP-SGD.

This file imports nothing, so that `model_export` and `dp.budgets` can be used without torch.
"""
