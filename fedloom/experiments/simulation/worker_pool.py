"""The simulation's workers: one single-threaded process per core.

For small models that is much faster than one process that uses all cores.
"""

import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from fedloom.common.errors import JobError
from fedloom.common.processes import exit_with_parent, get_cpu_count
from fedloom.data.pool.contributions import Contribution
from fedloom.experiments.setup import set_up_experiment
from fedloom.experiments.simulation.shared_buffers import ResultHandle, SharedBuffers
from fedloom.experiments.simulation.worker_context import WorkerContext
from fedloom.job import Job
from fedloom.tensors import weights
from fedloom.tensors.weights import Weights
from fedloom.training import devices

T = TypeVar("T")
Task = tuple[Any, ...]

_MIN_BUFFER_BYTES = 2 << 20
"""Small updates are returned in chunks, up to this size."""


class WorkerPool:
    """A pool of one worker, which executes tasks in this process."""

    worker_count = 1

    def __init__(self, worker_context: WorkerContext) -> None:
        self._worker_context = worker_context

    def set_model(self, model: Weights, model_bytes: bytes) -> None:
        """Set the model for later tasks; `model_bytes` is its safetensors file. No task may be running."""
        self._model = model

    def submit_tasks(self, method: Callable[..., T], tasks: Mapping[int, Task]) -> Iterator[tuple[int, T]]:
        """Queue a call of `method`, a method of `WorkerContext`, with each task's arguments.

        The returned iterator yields each task's key and result, in order of completion.
        """
        return ((key, method(self._worker_context, self._model, *task)) for key, task in tasks.items())


@dataclass
class _TaskBatch:
    method: Callable[..., Any]
    pending: list[tuple[int, Task]]
    results: deque[tuple[int, Any]] = field(default_factory=deque)


class _ProcessWorkerPool(WorkerPool):
    """A pool of processes. Tasks start only when a shared buffer is free, which bounds the unread results."""

    def __init__(
        self,
        executor: ProcessPoolExecutor,
        worker_count: int,
        model_buffer: Any,
        shared_buffers: SharedBuffers,
        max_chunk_size: int,
    ) -> None:
        self._executor, self.worker_count, self._model_buffer, self._version = executor, worker_count, model_buffer, 0
        self._shared_buffers, self._max_chunk_size = shared_buffers, max_chunk_size
        self._free_buffers = list(range(shared_buffers.buffer_count))
        self._queue: deque[_TaskBatch] = deque()
        self._running: dict[Future[ResultHandle], tuple[_TaskBatch, int]] = {}

    def set_model(self, model: Weights, model_bytes: bytes) -> None:
        self._model_buffer.raw = model_bytes
        self._version += 1

    def submit_tasks(self, method: Callable[..., T], tasks: Mapping[int, Task]) -> Iterator[tuple[int, T]]:
        self._queue.append(batch := _TaskBatch(method, list(tasks.items())))
        self._dispatch_tasks()
        return (self._wait_for_result(batch) for _ in tasks)

    def _wait_for_result(self, requested_batch: _TaskBatch) -> tuple[int, Any]:
        while not requested_batch.results:
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                batch, buffer_index = self._running.pop(future)
                batch.results += self._shared_buffers.read_result(future.result())
                self._free_buffers.append(buffer_index)
            self._dispatch_tasks()
        return requested_batch.results.popleft()

    def _dispatch_tasks(self) -> None:
        """Submit tasks in chunks that shrink towards the end of a batch, so that the workers finish together."""
        while self._free_buffers and self._queue:
            batch, buffer_index = self._queue[0], self._free_buffers.pop()
            chunk_size = max(1, min(len(batch.pending) // (2 * self.worker_count), self._max_chunk_size))
            tasks, batch.pending = batch.pending[:chunk_size], batch.pending[chunk_size:]
            future = self._executor.submit(_run_tasks, batch.method, self._version, tasks, buffer_index)
            self._running[future] = batch, buffer_index
            if not batch.pending:
                self._queue.popleft()


@contextmanager
def start_worker_pool(worker_context: WorkerContext, worker_count: int | None) -> Iterator[WorkerPool]:
    """Yield a pool of `worker_count` processes, by default one per core. A GPU is driven from this process."""
    experiment = worker_context.experiment
    worker_count = min(worker_count or get_cpu_count(), experiment.job.clients_per_round)
    devices.retain_freed_memory()
    if worker_count == 1 or experiment.torch_model.device.type != "cpu":
        yield WorkerPool(worker_context)
        return
    # Forking shares the data and starts at once, but is unsafe on macOS and with CUDA's autograd threads.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    model_buffer = context.RawArray("c", len(weights.to_bytes(experiment.initial_weights)))
    shared_buffers = SharedBuffers(context, worker_count + 2, max(experiment.update_bytes, _MIN_BUFFER_BYTES))
    stop_receiver, stop_sender = context.Pipe(duplex=False)
    source = worker_context if can_fork else (experiment.job, worker_context.pool)
    with (
        stop_receiver,
        stop_sender,
        ProcessPoolExecutor(
            worker_count, context, _initialise_worker, (source, model_buffer, shared_buffers, stop_receiver)
        ) as executor,
    ):
        try:
            yield _ProcessWorkerPool(
                executor, worker_count, model_buffer, shared_buffers, _MIN_BUFFER_BYTES // experiment.update_bytes
            )
        except BrokenProcessPool as error:
            raise JobError("A training process died, most likely for lack of memory. Use fewer --workers.") from error
        except BaseException:
            stop_sender.send(None)
            raise


class _WorkerState:
    """The globals of one worker process."""

    worker_context: WorkerContext
    model_buffer: Any
    shared_buffers: SharedBuffers
    version = 0
    model: Weights


def _initialise_worker(
    source: WorkerContext | tuple[Job, Contribution | None],
    model_buffer: Any,
    shared_buffers: SharedBuffers,
    stop_receiver: Connection,
) -> None:
    exit_with_parent(stop_receiver)
    torch.set_num_threads(1)
    devices.retain_freed_memory()
    _WorkerState.worker_context = (
        source if isinstance(source, WorkerContext) else WorkerContext(set_up_experiment(source[0]), source[1])
    )
    _WorkerState.model_buffer, _WorkerState.shared_buffers = model_buffer, shared_buffers


def _run_tasks(
    method: Callable[..., object], version: int, tasks: list[tuple[int, Task]], buffer_index: int
) -> ResultHandle:
    if _WorkerState.version != version:
        _WorkerState.model = weights.from_bytes(memoryview(_WorkerState.model_buffer).cast("B").toreadonly())
        _WorkerState.version = version
    results = [(key, method(_WorkerState.worker_context, _WorkerState.model, *task)) for key, task in tasks]
    return _WorkerState.shared_buffers.write_result(buffer_index, results)
