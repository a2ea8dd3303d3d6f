"""Keeping a fault to one message, where libraries would print pages about it from their threads."""

import inspect
import logging
import os
import sys
import threading
from typing import Any

from plaintrain.system import hosts
from plaintrain.system.console import say

_ABANDONED = "Event loop is closed"  # Orbax's other writes end so when one has failed.


def _uncaught(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    if str(error) != _ABANDONED:
        sys.__excepthook__(kind, error, trace)


def _unraisable(failure: Any) -> None:
    is_read = inspect.iscoroutine(failure.object)  # Its other reads are dropped unfinished.
    if not is_read and str(failure.exc_value) != _ABANDONED:
        sys.__unraisablehook__(failure)


def _in_a_thread(failure: Any) -> None:
    if isinstance(failure.exc_value, OSError):  # utils.track_memory's ends so on a full disk.
        say(f"Warning: a background task has stopped ({failure.exc_value}).")
    else:
        threading.__excepthook__(failure)


def tpu_library() -> None:
    """Installed for --plan on a machine without chips, it would complain at every start."""
    if not hosts.tpu_chips():
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")


def libraries() -> None:
    """This holds for the whole process, so only a command line calls it."""
    tpu_library()
    if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"])):  # The second is WSL's.
        # NVIDIA's plugin, installed for --plan, would report at every start that it has no card.
        logger = logging.getLogger("jax._src.xla_bridge")
        logger.addFilter(lambda record: "jax_plugins.xla_cuda" not in record.getMessage())
    for name in "absl", "asyncio":  # Orbax logs what it also raises.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.excepthook, sys.unraisablehook, threading.excepthook = _uncaught, _unraisable, _in_a_thread
