"""Real processes of our scripts that skip the seconds of importing, as forks of one that did.

The server has not touched a device, so each fork starts JAX for itself and exits as a script does.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
READ_ON_IMPORT = ("HF_", "JAX_LOG", "JAX_COMPILATION", "PYTHON")
_starting = threading.Lock()


def start(command, *, stdout, stderr, env=None, cwd="."):
    """As Popen of Python and a script, which it is where a fork would differ."""
    command, env = list(map(str, command)), dict(env or os.environ)
    changed = [name for name in env if env[name] != os.environ.get(name)]
    if sys.platform != "linux" or any(name.startswith(READ_ON_IMPORT) for name in changed):
        files = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        env["PYTHONPATH"] = str(ROOT)
        return subprocess.Popen(command, env=env, cwd=cwd, **files)
    return Fork([command[1:], env, os.path.abspath(cwd)], stdout, stderr)


@cache
def server():
    """Its socket. It ends when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    return ours, process


class Fork:
    """As much of a Popen as the tests use."""

    def __init__(self, request, stdout, stderr):
        self.returncode, (self._news, theirs) = None, os.pipe()
        with _starting:
            files = [theirs, stdout.fileno(), stderr.fileno()]
            socket.send_fds(server()[0], [json.dumps(request).encode()], files)
        os.close(theirs)
        self.pid = int(os.read(self._news, 10))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            self.returncode = int(os.read(self._news, 10))
            os.close(self._news)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("a fork", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(requests):
    """It returns only in a fork, with that one's request. The fork between them reports its end."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, files, *_ = socket.recv_fds(requests, 2**18, 3)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                os.dup2(files[1], 1), os.dup2(files[2], 2)
                return json.loads(message)
            os.write(files[0], b"%10d" % pid)
            os.write(files[0], b"%10d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        for file in files:
            os.close(file)


if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    import tempfile
    from types import SimpleNamespace

    import jax
    from jax._src import compiler

    import config
    import train  # noqa: F401
    from plaintrain.runs import plots

    plots.of_run([], "loss")  # It imports matplotlib and loads the fonts.
    config.parse_args(["--preset", "gpt_tiny"])  # And this the rest of tyro.
    # JAX lets only host 0 store a compiled step, though on a CPU each host has one of its own.
    compiler.distributed = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    gc.freeze()
    gc.set_threshold(100_000)
    sys.argv, env, folder = serve(socket.socket(fileno=int(sys.argv[1])))
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    tempfile.tempdir = None
    jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))
    runpy.run_path(sys.argv[0], run_name="__main__")
