"""A job's claim that its initial model comes from its seed: making the claim, and verifying it by a rebuild."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from fedloom.common.errors import JobError, UserError
from fedloom.common.formatting import replace_unprintable
from fedloom.job import is_function_reference
from fedloom.job.client_sampling import derive_seed
from fedloom.protocol.job_spec import JobSpec
from fedloom.protocol.spec_model import build_spec_model
from fedloom.tensors import weights
from fedloom.tensors.weights import Array, BytesLike, Weights

_TENSOR_TOLERANCE = 2.0**-16
"""The difference that rounding may cause on another processor, as a fraction of a tensor's largest value."""


def declare_start(job_spec: JobSpec, model_source: str, initial_weights: Weights) -> JobSpec:
    """Return `job_spec`, with `start` changed to "uploaded" if other organisations might fail to rebuild the model.

    That is so if a second build differs, or if a tensor has content that does not depend on the seed, which may have
    been read from a file that only the proposer has.
    """
    if job_spec.start != "seed":
        return job_spec
    is_reproducible = not (
        (is_function_reference(model_source) and _has_unseeded_content(job_spec, model_source, initial_weights))
        or _compare_weights(initial_weights, _build_weights(job_spec, model_source))
    )
    return job_spec if is_reproducible else job_spec.model_copy(update={"start": "uploaded"})


def find_start_mismatch(job_spec: JobSpec, model_source: str, content: BytesLike) -> str | None:
    """Return how the model file `content` differs from what `model_source` builds from the seed, or None if it matches.

    Raise UserError if `model_source` cannot be built, or has other tensors than the job's.
    """
    return _find_confirmed_mismatch(job_spec, model_source, content, _build_weights(job_spec, model_source))


def check_seeded_start(
    job_spec: JobSpec, model_source: str, model_digest: str, fetch_model: Callable[[], BytesLike]
) -> None:
    """Raise UserError unless the model with `model_digest` is the one that `model_source` builds from the seed.

    `fetch_model` returns that model's file. It is called only if the rebuild does not have the same bits.
    """
    expected = _build_weights(job_spec, model_source)
    if weights.compute_digest(weights.to_bytes(expected)) == model_digest:
        return
    try:
        content = fetch_model()
    except JobError as error:
        raise UserError(
            f"The job's starting model does not have the digest that its seed gives here, and cannot be fetched for "
            f"comparison ({error}). Retry when our aggregator and the proposer's are running, or decline the job."
        ) from error
    if mismatch := _find_confirmed_mismatch(job_spec, model_source, content, expected):
        raise UserError(describe_false_claim(mismatch))


def describe_false_claim(mismatch: str) -> str:
    """Return the error message for a result of `find_start_mismatch`."""
    return (
        "The job claims to start from its seed, but its starting model is not the one that the seed gives: "
        f"{replace_unprintable(mismatch)}. It could hold a backdoor. Decline or cancel the job. If the proposer's "
        "model code or torch version differs from ours, it can propose the model with model.start."
    )


def _find_confirmed_mismatch(job_spec: JobSpec, model_source: str, content: BytesLike, expected: Weights) -> str | None:
    """Compare `content` with `expected`, and confirm a mismatch with a rebuild in a new process.

    Another job's thread may have drawn from the global generators during the build of `expected`. That can cause a
    false mismatch, but never a false match.
    """
    try:
        proposed = weights.from_bytes(content)
    except weights.MalformedError as error:
        return str(error)
    if not _compare_weights(proposed, expected):
        return None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return _compare_weights(proposed, executor.submit(_build_weights_after_import, job_spec, model_source).result())


def _build_weights(job_spec: JobSpec, model_source: str) -> Weights:
    seed = derive_seed(job_spec.to_job(), "model")
    return build_spec_model(job_spec, model_source, seed, torch.device("cpu")).get_weights()


def _build_weights_after_import(job_spec: JobSpec, model_source: str) -> Weights:
    """Build twice, because the first build imports modules, which may draw random numbers."""
    _build_weights(job_spec, model_source)
    return _build_weights(job_spec, model_source)


def _has_unseeded_content(job_spec: JobSpec, model_source: str, initial_weights: Weights) -> bool:
    """Return whether a float tensor is the same under another seed, and is neither a constant nor a mask."""
    other_weights = _build_weights(job_spec.model_copy(update={"seed": job_spec.seed ^ 1}), model_source)
    return any(
        "float" in tensor.dtype.name
        and np.array_equal(tensor, other_weights[name])
        and ((tensor != tensor.min(initial=np.inf)) & (tensor != tensor.max(initial=-np.inf))).any()
        for name, tensor in initial_weights.items()
    )


def _compare_weights(proposed: Weights, expected: Weights) -> str | None:
    """Return the first difference that rounding does not explain, or None."""
    signature = {name: (tensor.shape, tensor.dtype) for name, tensor in expected.items()}
    return weights.find_mismatch(proposed, signature) or next(
        (
            f"{name} has other values"
            for name in expected
            if not _is_equal_within_rounding(proposed[name], expected[name])
        ),
        None,
    )


def _is_equal_within_rounding(proposed: Array, expected: Array) -> bool:
    if proposed.tobytes() == expected.tobytes():
        return True
    if "float" not in expected.dtype.name:
        return False
    last_bit = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(expected.dtype.name, 0.0)
    proposed, expected = proposed.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(proposed, expected, rtol=last_bit, atol=_TENSOR_TOLERANCE * largest, equal_nan=True))
