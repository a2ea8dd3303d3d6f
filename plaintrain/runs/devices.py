"""Check a launch's hosts and devices, and set up its compilation cache."""

from contextlib import ExitStack
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from config import PRESETS
from plaintrain.inputs import cache
from plaintrain.runs import identity
from plaintrain.runs.run import Run
from plaintrain.settings import Config, UserError
from plaintrain.system import hosts, storage


def check_hosts_agree(run: Run) -> None:
    """Raise if hosts have different settings or data. JAX would train on without a warning."""
    ours = identity.settings(run.cfg, without=identity.PER_HOST) | run.fingerprints
    ours["data"] += run.split.name
    first, *others = hosts.exchange(ours)
    for index, theirs in enumerate(others, 1):
        if flags := [identity.flag(name) for name in first if first[name] != theirs.get(name)]:
            raise UserError(
                f"hosts 0 and {index} differ in {', '.join(flags)}; "
                "give all hosts the same command and the same files."
            )


def refuse_cpu_fallback(cfg: Config, mesh: Mesh) -> None:
    """Raise if a full-size preset is about to use the CPU of a machine that has an accelerator.

    When the accelerator's plugin is missing or fails, JAX only prints a warning.
    """
    is_full_size = cfg.preset in PRESETS and not cfg.preset.endswith("_tiny")
    is_on_cpu = mesh.devices.flat[0].platform == "cpu"
    if not (is_full_size and is_on_cpu) or jax.config.values["jax_platforms"] == "cpu":
        return
    if hosts.tpu_chips():
        accelerator, extra = "a TPU", "tpu"
    elif hosts.has_nvidia_gpu():
        accelerator, extra = "an NVIDIA GPU", "cuda"
    else:
        return
    raise UserError(
        f"this machine has {accelerator}, but JAX found only the CPU. Install the plugin with "
        f'pip install -e ".[{extra}]". If it is installed, see the warnings above, and check that '
        f"no other process is using the device. To run {cfg.preset} on the CPU anyway, set "
        "JAX_PLATFORMS=cpu."
    )


def use_compilation_cache(run: Run, holding: ExitStack | None) -> None:
    """Keep the compiled steps where the next launch, and every host, will find them."""
    if not run.cfg.compilation_cache or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = cache.cache_folder(run.cfg)
    # A preempted VM loses its disk, and of several hosts only the first writes to the cache.
    if storage.in_bucket(run.out) or jax.process_count() > 1:
        folder = run.out
    settings = {"jax_compilation_cache_dir": str(folder / "compiled")}
    if storage.in_bucket(folder):  # XLA would write the GPU's autotuning results as local files.
        settings["jax_persistent_cache_enable_xla_caches"] = "none"

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads these settings only once.

    if holding:  # A later run in this process has a folder of its own.
        holding.callback(apply, {name: jax.config.values[name] for name in settings})
    apply(settings)
