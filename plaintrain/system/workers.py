"""Run work in other processes or threads.

Unlike multiprocessing's workers, ours neither inherit the devices nor run the main script again.
"""

import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any

import cloudpickle
import loky

from plaintrain.settings import UserError
from plaintrain.system import console

# The signals on which a run saves and stops: a closed terminal, Ctrl-C and a scheduler's request.
STOP_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM

_POLL_SECONDS = 0.5
_function: Any = None  # In a worker process, this is the function that its pool was given.


class WorkerDied(UserError):
    """A process that builds batches was killed."""


def _init_worker(parent: int, function: bytes) -> None:
    """Set up a worker process, and unpickle the `function` that it will call."""

    def exit_with_parent() -> None:  # Otherwise a worker would outlive a parent that is killed.
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    global _function
    # A terminal or a scheduler also signals the workers, while the parent has a step to finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _function = cloudpickle.loads(function)
    gc.freeze()  # Otherwise every full collection would go through all of JAX's objects.


def pool(count: int, env: dict[str, str], function: Callable | None = None) -> Any:
    """Return a pool of `count` processes, which start with the first task.

    `env` is added to their environment, and `call` applies `function` in any of them.
    """
    env = env | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    arguments = os.getpid(), cloudpickle.dumps(function)
    return loky.ProcessPoolExecutor(count, initializer=_init_worker, initargs=arguments, env=env)


@contextmanager
def threads(count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool for work that may take long. Ctrl-C does not wait for the threads."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    except KeyboardInterrupt as error:
        raise console.Abandoned from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def call(item: Any) -> Any:
    """In a worker, call the `function` that its pool was given."""
    return _function(item)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals in this thread, and so in every process that it starts meanwhile.

    A worker needs seconds to import JAX, and can only ignore the signals after that.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def in_order(function: Callable, items: Iterable, count: int) -> Iterator:
    """Yield `function(item)` for each item, in order, computed by `count` worker processes.

    Each worker receives `function` only once, and the workers stay a few items ahead.
    """
    items = iter(items)
    with _stop_signals_blocked():
        resource_tracker.ensure_running()  # Left to loky, this call would unblock the signals.
        # loky would mistake the pages of a memory-mapped file for a leak, and restart the worker.
        workers = pool(count, {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}, function)
    try:
        with _stop_signals_blocked():
            ahead = deque(workers.submit(call, item) for item in islice(items, 2 * count))
        while ahead:
            ahead.extend(workers.submit(call, item) for item in islice(items, 1))
            yield ahead.popleft().result()
    finally:
        workers.shutdown(kill_workers=True)
