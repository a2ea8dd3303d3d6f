"""Run on several hosts: connect them, exchange small values, and fail together.

Every host runs the same program on the same global arrays. With one host, there is nothing to
connect or to wait for. The end of the file quiets noisy libraries and finds the host's memory.
"""

import glob
import importlib.util
import inspect
import itertools
import json
import logging
import math
import os
import re
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import jax
import numpy as np
from jax._src import clusters, xla_bridge
from jax.experimental import mesh_utils
from jax.experimental.multihost_utils import process_allgather

from plaintrain.settings import HostsConfig, UserError
from plaintrain.system.console import causes, say

# A host that fails alone waits this long for the others to exit. The heartbeat timeout stays at
# JAX's 100 seconds, because a shorter one can kill a healthy process that is busy.
_PATIENCE: Any = {"shutdown_timeout_seconds": 20}
_BARRIER_IDS = itertools.count()
_LOST_HOST = r"(?i)Gloo|NCCL|UNAVAILABLE|barrier (timed out|failed)|coordination.?service|heartbeat"


def tpu_chips() -> int:
    """Return the number of TPU chips in this machine."""
    return len(glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*"))


def has_nvidia_gpu() -> bool:
    """Return whether this machine has NVIDIA's driver, whether or not JAX can use it."""
    return any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"]))  # The second is WSL's.


def _may_be_a_pod() -> bool:
    """Return whether this machine may be one of several hosts of a TPU pod.

    Only a machine that has TPU chips is allowed to ask the cloud's metadata server for its peers.
    """
    peers = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if peers and "," not in peers and os.environ.get("MEGASCALE_NUM_SLICES", "1") == "1":
        return False  # On Kaggle the one peer is "local", which JAX would try to reach.
    wants_tpu = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return wants_tpu and tpu_chips() > 0 and importlib.util.find_spec("libtpu") is not None


def _leave_the_pod() -> None:
    """Tell the TPU library that this host is alone, or it would wait for the rest of the pod."""
    for name in list(os.environ):
        if name.startswith(("MEGASCALE_", "TPU_PROCESS_ADDR")):
            del os.environ[name]
    os.environ.update(TPU_PROCESS_BOUNDS="1,1,1", TPU_HOST_BOUNDS="1,1,1")
    os.environ.update(TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0", CLOUD_TPU_TASK_ID="0")
    if tpu_chips() == 4:
        os.environ.setdefault("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1")


def _is_a_slurm_step() -> bool:
    """Return whether srun started this process as one of several tasks."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1))
    return int(tasks) > 1 and "SLURM_STEP_NODELIST" in os.environ


def _find_cluster(cfg: HostsConfig) -> tuple[str | None, int | None, int | None, Any]:
    """Return the coordinator's address, the number of hosts, this host's index and its GPUs."""
    if cfg.coordinator:
        return cfg.coordinator, cfg.count, cfg.index, None
    if not (_is_a_slurm_step() or _may_be_a_pod()):
        return None, 1, 0, None
    # jax.distributed.initialize would detect these itself, but it would then listen on every
    # network interface, even on a TPU VM that has no other hosts.
    return clusters.ClusterEnv.auto_detect_unset_distributed_params(
        coordinator_address=os.environ.get("JAX_COORDINATOR_ADDRESS"),
        num_processes=None,
        process_id=None,
        local_device_ids=None,
        cluster_detection_method="slurm" if _is_a_slurm_step() else None,
        initialization_timeout=300,
    )


def _bind_address(address: str) -> str:
    """Return where the coordinator listens: at its own address, unless the user sets another."""
    if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return chosen
    name, _, port = address.rpartition(":")
    is_own_name = name.partition(".")[0] == socket.gethostname().partition(".")[0]
    if is_own_name and socket.gethostbyname(name) == "127.0.1.1":  # Debian's and Ubuntu's default
        say(
            f"Warning: {name} is a loopback address in /etc/hosts, so other machines cannot reach "
            f"it. If the run has any, set JAX_COORDINATOR_BIND_ADDRESS=0.0.0.0:{port}.",
            aside=True,
        )
    return address


def connect(cfg: HostsConfig) -> None:
    """Join the hosts of `cfg`, of a SLURM step or of a TPU pod. Call this before using JAX."""
    if xla_bridge.backends_are_initialized():  # The hosts are connected, or it is too late.
        if cfg.count not in (None, jax.process_count()):
            raise UserError(
                f"--hosts.count is {cfg.count}, and JAX sees {jax.process_count()}. "
                "A program must open its run before it uses JAX."
            )
        return
    if cfg.count == 1 and _may_be_a_pod():
        _leave_the_pod()
    if cfg.count == 1 or jax.distributed.is_initialized():
        return
    address, count, index, gpus = _find_cluster(cfg)
    if count in (None, 1):
        return
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=_bind_address(str(address)) if index == 0 else None,
        num_processes=count,
        process_id=index,
        local_device_ids=None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else gpus,
        cluster_detection_method="deactivate",
        **_PATIENCE,
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX's own handler would swallow it.
    exchange(None)  # Connections time out, so open them before the hosts drift apart.


def arranged(devices: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Arrange `devices` into the array of a mesh, with the closest devices along the last axis.

    The first axes are the ones that cross TPU slices or GPU nodes, where links are slowest.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform != "tpu":
        in_order = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.id))
        return np.reshape(in_order, shape)
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # Factor each axis into a part across slices and a part within a slice. `spanned` has the
    # number of slices that an axis and the axes before it span together.
    spanned = [math.gcd(math.prod(shape[: axis + 1]), slices) for axis in range(len(shape))]
    across = [n // before for n, before in zip(spanned, [1, *spanned], strict=False)]
    within = [size // n for size, n in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def is_first() -> bool:
    """Return whether this is the host that logs and writes files."""
    return jax.process_index() == 0


@contextmanager
def only_first_prints() -> Iterator[None]:
    """Discard the output of every host except the first."""
    if is_first():
        yield
        return
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


def exchange(value: Any) -> list[Any]:
    """Return every host's `value`, which must fit in JSON. This waits until all hosts call it."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    texts = process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(text.tobytes()) for text in texts]


@contextmanager
def failing_together(*, slow: bool = False) -> Iterator[None]:
    """Raise one host's user error or OSError on all hosts, so that no host waits forever.

    The block must not contain a collective. With `slow`, hosts may finish the block days apart, so
    they first meet at a barrier, because a collective would time out.
    """
    message = None
    try:
        yield
    except (UserError, OSError) as error:
        if jax.process_count() == 1:
            raise
        message = str(error)
    if slow and jax.process_count() > 1:
        from orbax.checkpoint.multihost import get_barrier_sync_fn

        get_barrier_sync_fn()(key=f"plaintrain-{next(_BARRIER_IDS)}", timeout_ms=2**31 - 1)
    for index, failure in enumerate(exchange(message)):
        if failure is not None:
            raise UserError(f"on host {index}, {failure}")


def is_gone(error: BaseException) -> bool:
    """Return whether `error`, or any of its causes, comes from waiting for another host."""
    if jax.process_count() == 1:
        return False
    for cause in causes(error):
        is_from_jax = isinstance(cause, jax.errors.JaxRuntimeError) or "Gloo" in str(cause)
        if isinstance(cause, TimeoutError) or (is_from_jax and re.search(_LOST_HOST, str(cause))):
            return True
    return False


@contextmanager
def leaving_if_one_dies() -> Iterator[None]:
    """Exit immediately with one message if another host has died.

    A collective with a dead host raises at once, but an ordinary exit would wait for that host.
    """
    try:
        yield
    except Exception as error:
        is_from_step = isinstance(error, ValueError) and re.search("NCCL|UNAVAILABLE", str(error))
        if jax.process_count() == 1 or not (is_from_step or is_gone(error)):
            raise
        cause = (str(error) or type(error).__name__).splitlines()[0][:300]
        say(f"error: another host is gone ({cause}). Repeat the command on every host.", aside=True)
        os._exit(1)


# --- Print one message for a fault, instead of the pages that libraries print from threads ---


# When one of Orbax's writes fails, its other writes end with this error.
_ABANDONED_WRITE = "Event loop is closed"


def _on_uncaught(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    if str(error) != _ABANDONED_WRITE:
        sys.__excepthook__(kind, error, trace)


def _on_unraisable(failure: Any) -> None:
    # When one of Orbax's reads fails, its other reads are dropped as unfinished coroutines.
    is_dropped_read = inspect.iscoroutine(failure.object)
    if not is_dropped_read and str(failure.exc_value) != _ABANDONED_WRITE:
        sys.__unraisablehook__(failure)


def _on_thread_error(failure: Any) -> None:
    if isinstance(failure.exc_value, OSError):  # A full disk ends utils.track_memory's thread.
        say(f"Warning: a background task has stopped ({failure.exc_value}).")
    else:
        threading.__excepthook__(failure)


def quiet_libraries() -> None:
    """Silence the libraries' noise. This affects the whole process, so only commands call it."""
    if not tpu_chips():  # If installed for --plan, the TPU library would warn at every launch.
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    if not has_nvidia_gpu():
        # If installed for --plan, NVIDIA's plugin would report at every launch that it has no GPU.
        logger = logging.getLogger("jax._src.xla_bridge")
        logger.addFilter(lambda record: "jax_plugins.xla_cuda" not in record.getMessage())
    for name in "absl", "asyncio":  # Orbax logs the errors that it also raises.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.excepthook = _on_uncaught
    sys.unraisablehook = _on_unraisable
    threading.excepthook = _on_thread_error


def host_bytes() -> float:
    """Return the bytes of host memory that this process may use."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit in limits if limit > 0)])
