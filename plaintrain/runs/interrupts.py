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
    """A context in which an interrupt is only recorded. Leaving it then ends the program."""

    def __init__(self, mesh: Mesh) -> None:
        self._one_per_device = NamedSharding(mesh, P(mesh.axis_names))
        self._handlers: dict[int, Any] = {}
        self._signal = 0  # the first signal that this host received
        self._signal_time = 0.0
        self._vote: Any = 0  # the highest status of any host at the previous poll
        self.dead_worker: WorkerDied | None = None
        # All hosts know this exit status: 1 for a dead worker, or 128 plus a signal's number.
        self.agreed = 0

    def __enter__(self) -> "Interrupts":
        # Only the main thread may set signal handlers.
        if threading.current_thread() is threading.main_thread():
            for number in workers.STOP_SIGNALS:
                is_under_nohup = number == SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if kind is not None or not self.agreed:
            return
        if self.agreed == 1:
            raise self.dead_worker or WorkerDied("a data worker has died on another host.")
        if self.agreed == 128 + SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(self.agreed)

    def _on_signal(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal = number
            self._signal_time = time.monotonic()
            with console.unless_disconnected(2):
                os.write(2, _STOPPING)
        elif number == SIGINT and time.monotonic() - self._signal_time > 1:
            # A SIGINT within a second is only the first Ctrl-C again, forwarded by a launcher.
            raise KeyboardInterrupt

    def poll(self) -> bool:
        """Return whether to stop. All hosts call this together, and get the same answer."""
        status = 128 + self._signal if self._signal else int(self.dead_worker is not None)
        if jax.process_count() == 1:
            self.agreed = status
        elif not self.agreed:
            # The devices compute the maximum over all hosts. Like the metrics, it is read one call
            # late, so that the devices stay busy.
            self.agreed = int(self._vote)
            own_vote = np.array([status], np.int32)
            shape = (self._one_per_device.num_devices,)
            votes = jax.make_array_from_callback(shape, self._one_per_device, lambda _: own_vote)
            self._vote = votes.max()
        return self.agreed > 0
