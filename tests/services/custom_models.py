"""Models that a job names as `module:function`."""

import itertools
import os
import threading

from torch import nn

from scripts.drills import tiny_job


def build_model_with_buffers():
    """Return a model with batch normalisation and dropout."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 10))


def build_stalling_model():
    """Return a model that hangs in its third training step if the environment variable STALL is set.

    A job then advances by one or two rounds, and cannot end.
    """

    def stall_third_step(module, _):
        if module.training and "STALL" in os.environ and next(step_numbers) > 2:
            threading.Event().wait()

    model, step_numbers = tiny_job.build_model(), itertools.count(1)
    model.register_forward_pre_hook(stall_third_step)
    return model
