"""Processes that, unlike multiprocessing's, neither inherit the devices nor run the script."""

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
_function: Any = None  # in a worker of `in_order`


class WorkerDied(UserError):
    """A process that builds batches was killed."""


def _begin(parent: int, function: bytes) -> None:
    def watch() -> None:  # A worker would outlive a parent that is killed.
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    global _function
    # A terminal or a scheduler signals these too, while the parent still has a step to finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    _function = cloudpickle.loads(function)
    gc.freeze()  # Otherwise every full collection would go through all of JAX's objects.


def pool(count: int, env: dict[str, str], function: Callable | None = None) -> Any:
    """So many, with `env` added to their environment. They start with the first task."""
    env = env | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    first = os.getpid(), cloudpickle.dumps(function)
    return loky.ProcessPoolExecutor(count, initializer=_begin, initargs=first, env=env)


@contextmanager
def threads(count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """For work that may be long. Ctrl-C does not wait for it."""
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
    """`map`, by `count` workers that each get `function` once. They stay a little ahead."""
    items = iter(items)
    with _stop_signals_blocked():
        resource_tracker.ensure_running()  # Left to loky, this call would unblock the signals.
        # loky would take the pages of a mapped file for a leak, and start the worker anew.
        workers = pool(count, {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}, function)
    try:
        with _stop_signals_blocked():
            ahead = deque(workers.submit(call, item) for item in islice(items, 2 * count))
        while ahead:
            ahead.extend(workers.submit(call, item) for item in islice(items, 1))
            yield ahead.popleft().result()
    finally:
        workers.shutdown(kill_workers=True)
