"""Turn a signal or a dead data worker into an orderly stop of all hosts at the same step."""

import os
import signal
import threading
import time
from signal import SIGHUP, SIGINT
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from plaintrain.system import console, workers
from plaintrain.system.workers import WorkerDied

_STOPPING = b"\nStopping after this step. Ctrl-C now stops at once, without saving.\n"


class Interrupts:
    """Inside its `with`, an interrupt is only noted. Leaving the `with` then ends the program."""

    def __init__(self, mesh: Mesh) -> None:
        self._everywhere = NamedSharding(mesh, P(mesh.axis_names))
        self._handlers: dict[int, Any] = {}
        self._signal, self._since = 0, 0.0  # the signal that this host got, and when
        self._vote: Any = 0
        self.dead_worker: WorkerDied | None = None
        self.agreed = 0  # the exit status that all hosts know of: 1, or 128 plus a signal

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():  # No other can have handlers.
            for number in workers.STOP_SIGNALS:
                is_under_nohup = (number, signal.getsignal(number)) == (SIGHUP, signal.SIG_IGN)
                if not is_under_nohup:
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if kind is not None or not self.agreed:
            return
        if self.agreed == 1:
            raise self.dead_worker or WorkerDied("a data worker has died on another host.")
        raise KeyboardInterrupt if self.agreed == 128 + SIGINT else SystemExit(self.agreed)

    def _note(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
            with console.unless_disconnected(2):
                os.write(2, _STOPPING)
        elif number == SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt  # Any sooner, it is the first one again, from a launcher.

    def poll(self) -> bool:
        """Return whether to stop. All hosts call this together, and get the same answer."""
        status = 128 + self._signal if self._signal else int(self.dead_worker is not None)
        if jax.process_count() == 1:
            self.agreed = status
        elif not self.agreed:
            # The devices count the votes, and like metrics the count is read one call late.
            self.agreed, own = int(self._vote), np.array([status], np.int32)
            shape = (self._everywhere.num_devices,)
            self._vote = jax.make_array_from_callback(shape, self._everywhere, lambda _: own).max()
        return self.agreed > 0
