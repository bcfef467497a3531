"""PyOD's outlier detectors as alternatives to COF in FLD."""

import importlib
import inspect
import warnings
from typing import Any

import numpy as np

from fedloom.common import plugins
from fedloom.common.errors import UserError
from fedloom.tensors.weights import Array


def compute_pyod_scores(name: str, grams: Array) -> Array:
    """Return the scores, [layer, client], of the detector in the module `pyod.models.<name>`.

    Its input is the clients' coordinates on the layer's principal axes, which preserve every distance and angle.
    """
    detector_type, client_count = _load_detector(name), grams.shape[-1]
    candidate_options = {"n_neighbors": client_count - 1, "random_state": 0}
    options = {
        key: value for key, value in candidate_options.items() if key in inspect.signature(detector_type).parameters
    }
    scores = np.zeros(grams.shape[:2])
    for layer, gram in enumerate(grams):
        if client_count > 2 and gram.any():
            values, axes = np.linalg.eigh(gram / gram.max())
            try:
                with warnings.catch_warnings(action="ignore"):
                    scores[layer] = detector_type(**options).fit(axes * np.sqrt(values.clip(0))).decision_scores_
            except Exception as error:
                raise UserError(
                    f"PyOD's {name} failed: {plugins.describe_exception(error)}. Choose another."
                ) from error
    return np.nan_to_num(scores)


def _load_detector(name: str) -> Any:
    try:
        module = importlib.import_module(f"pyod.models.{name}")
        return next(
            member
            for member in vars(module).values()
            if hasattr(member, "fit_predict") and member.__module__ == module.__name__
        )
    except (ImportError, StopIteration) as error:
        raise UserError(
            f"defence.detector: cannot load PyOD's {name} ({error}). Install Fedloom's extra `research`, and name a "
            "module of pyod.models, such as lof, knn or iforest."
        ) from error
