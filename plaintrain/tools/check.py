"""--check: verify a machine in a few minutes, before paying it to train for days.

It builds a model with the preset's shapes and very few layers, times its training step, runs the
comparisons of runs/comparisons.py, and prints a report that can be pasted into a bug report.
"""

import math
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import convert
import generate
import model
import utils
from checkpoint import Checkpoints
from plaintrain import trees
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.nn import lora
from plaintrain.runs import (
    comparisons,
    devices,
    folders,
    identity,
    provenance,
    setup,
    summary,
)
from plaintrain.runs.comparisons import Comparison
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import hosts, memory, storage
from plaintrain.system.console import say
from plaintrain.tools import plan
from plaintrain.trees import Params

_MAX_PARAMETERS = 5e8  # A model that would be larger with two layers gets only one.
_MAX_SEQ_LEN = 16_384  # A single device has to compute the plain model.
_TIMED_SECONDS = 3


def _with_few_layers(cfg: ModelConfig, layers: int = 2) -> ModelConfig:
    """Return `cfg` with at most `layers` layers in the encoder and in the decoder."""
    shallow = replace(
        cfg,
        encoder_layers=min(cfg.encoder_layers, layers),
        decoder_layers=min(cfg.decoder_layers, layers),
        image_depths=(1,) * len(cfg.image_depths),
    )
    if layers > 1 and trees.size(model.param_table(shallow)) > _MAX_PARAMETERS:
        return _with_few_layers(cfg, 1)
    return shallow


def _shrunk(full: Config, mesh: Mesh) -> Config:
    """Return a config with few layers, and the `full` model's rematerialization and unrolling."""
    batch = plan.batch_shapes(full, mesh, full.batch_size or 0)
    net = replace(memory.fitted(full, mesh, batch).model, unroll_if_fused=False)
    return replace(full, model=_with_few_layers(net), seq_len=min(full.seq_len, _MAX_SEQ_LEN))


@contextmanager
def _scratch_folder(out: Path) -> Iterator[Path]:
    """Yield a new folder inside `out`. Then delete it, and any parents that were made for it."""
    folder = out / f"check-{hosts.exchange(uuid.uuid4().hex[:8])[0]}"
    is_local = not storage.in_bucket(out)
    new_parents = [path for path in folder.parents if is_local and not path.exists()]
    hosts.exchange(None)  # No host may create a folder before all have looked.
    try:
        yield folder
    finally:
        if hosts.is_first():
            storage.remove(folder)
            for path in new_parents:
                with suppress(OSError):  # Something else may have been put there meanwhile.
                    path.rmdir()


def _say_labeled(label: str, text: str) -> None:
    """Print a line of the report, aligned with the lines of the run summary."""
    say(f"{label:<{summary.LABEL_WIDTH}}{text}")


# --- Speed and memory ---


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _time_training(
    cfg: Config, mesh: Mesh, init_state: Callable, make_train_step: Callable
) -> tuple[Any, Any]:
    """Train for a few seconds and print the speed. Return the state and the compiled step."""
    batch = comparisons.random_batch(cfg, mesh)
    with memory.explaining_out_of_memory(mesh):
        state = init_state(cfg, mesh)
        step = make_train_step(cfg, mesh, 100_000).lower(state, batch).compile()

        def run_steps(count: int) -> float:
            """Run `count` steps, and return the seconds per step."""
            nonlocal state
            start = time.perf_counter()
            previous = None
            for _ in range(count):
                state, metrics = step(state, batch)
                jax.block_until_ready(previous)  # As in the real loop, the host is one step ahead.
                previous = metrics
            loss = float(metrics["loss"])
            if not math.isfinite(loss):
                raise UserError(f"the loss is {loss}.")
            jax.block_until_ready(state)
            return (time.perf_counter() - start) / count

        run_steps(1)  # The first step also warms the devices up.
        timed_steps = math.ceil(_TIMED_SECONDS / run_steps(1))
        seconds = run_steps(hosts.exchange(timed_steps)[0])  # All hosts must run the same number.
    kernel = utils.attention_kernel(cfg, mesh)
    _say_labeled("speed", f"{batch.tokens.size / seconds:,.0f} tokens/s with {kernel} attention")
    return state, step


def _print_memory(full: Config, cfg: Config, mesh: Mesh, step: Any) -> None:
    """Print the small model's measured, compiled and estimated memory, and the full estimate."""

    def estimate(cfg: Config) -> str:
        batch = plan.batch_shapes(cfg, mesh, cfg.batch_size or 0)
        return _gib(memory.needed(memory.fitted(cfg, mesh, batch), mesh, batch))

    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    peak = max(each.get("peak_bytes_in_use", 0) for each in stats)
    measured = f"{_gib(peak)} measured" if peak else "not measured on this device"
    compiled = _gib(memory.compiled_peak(step, mesh))
    _say_labeled(
        "memory", f"peak {measured}; {compiled} by the compiler; {estimate(cfg)} by our estimate"
    )
    capacity = memory.capacity(mesh)
    of_capacity = f", of {_gib(capacity)} per device" if capacity else ""
    _say_labeled("", f"with all its layers, the model needs {estimate(full)}{of_capacity}")


# --- The report ---


def _compare_checkpoint(state: Any, mesh: Mesh, folder: Path) -> Comparison:
    """Save and restore `state`. The error is the share of its arrays that have changed."""
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state, {})
    with Checkpoints(folder) as checkpoints:
        restored, _ = checkpoints.restore_latest(state, mesh)
    are_equal = jax.jit(partial(jax.tree.map, jnp.array_equal))(state, restored)
    are_equal = trees.by_path(jax.device_get(are_equal))
    changed = [path for path, is_equal in are_equal.items() if not is_equal]
    where = changed[0] if changed else f"{len(are_equal)} arrays"
    return Comparison(len(changed) / len(are_equal), 0, where)


def _compare_kv_cache(cfg: ModelConfig, mesh: Mesh, params: Params) -> Comparison:
    """Generate on the mesh, and compare the result with the plain model's logits."""
    on_the_mesh = partial(generate.generate_ids, comparisons.sharded(params, cfg, mesh), cfg)
    return comparisons.compare_kv_cache(cfg, params, on_the_mesh)


def _compare_export(cfg: ModelConfig, mesh: Mesh, params: Params, folder: Path) -> Comparison:
    """Export the model into `folder`, load it again, and compare the logits."""
    tokenizer = load_tokenizer("bytes", for_decoder=not cfg.encoder_layers)
    convert.export(folder, comparisons.sharded(params, cfg, mesh), cfg, tokenizer)
    with tempfile.TemporaryDirectory() as local:  # safetensors cannot read from a bucket.
        if storage.in_bucket(folder):
            for file in folder.iterdir():
                storage.copy(file, Path(local, file.name))
            folder = Path(local)
        loaded_cfg = convert.load_config(folder, lora.base(cfg))
        loaded = convert.load_params(folder, loaded_cfg)
    batch = comparisons.short_batch(cfg)
    actual = comparisons.plain_logits(loaded, loaded_cfg, batch)
    expected = comparisons.plain_logits(params, cfg, batch)
    error = comparisons.logits_error(actual, expected)
    return Comparison(error, comparisons.TOLERANCES["fp32"], "the logits")


@contextmanager
def _recording_failure(name: str, failures: list[str]) -> Iterator[None]:
    """Report an exception as a failure of `name`, so that the other comparisons still run."""
    try:
        yield
    except Exception as error:
        if hosts.is_gone(error):
            raise
        is_expected = isinstance(error, UserError | OSError)
        _say_labeled("FAILED", f"{name}: {error if is_expected else traceback.format_exc()}")
        failures.append(name)


def _report(name: str, compare: Callable[[], Comparison], failures: list[str]) -> None:
    """Run a comparison, print the worst host's result, and add `name` to `failures` if it fails."""
    with _recording_failure(name, failures):
        on_each_host = [Comparison(*each) for each in hosts.exchange(compare())]
        worst = max(on_each_host, key=lambda each: (not each.passed, each.error))
        verdict = "passed" if worst.passed else "FAILED"
        error = f"error {worst.error:.2g} in {worst.where}, tolerance {worst.tolerance:g}"
        _say_labeled(verdict, f"{name}: {error}")
        if not worst.passed:
            failures.append(name)


def _print_setup(cfg: Config, mesh: Mesh) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in provenance.versions().items())
    _say_labeled("preset", f"{cfg.preset}, at commit {provenance.commit() or 'unknown'}")
    _say_labeled("versions", versions)
    _say_labeled("runtime", " ".join(jax.local_devices()[0].client.platform_version.split()))
    say(summary.without_data(cfg, mesh))


def run(cfg: Config, init_state: Callable, gradients: Callable, make_step: Callable) -> None:
    """Check these three functions of train.py on this machine, and raise if anything fails."""
    mesh = utils.make_mesh(**vars(cfg.mesh))
    with hosts.failing_together(slow=True):
        devices.refuse_cpu_fallback(cfg, mesh)
        out = identity.folder(cfg)
        full = setup.without_data(cfg, mesh)
    folders.check_usable(out)
    cfg = _shrunk(full, mesh)
    _print_setup(cfg, mesh)
    say("Compiling and comparing. This takes a few minutes.", aside=True)

    failures: list[str] = []
    report = partial(_report, failures=failures)
    with _scratch_folder(out) as folder:
        # The step runs first, so that the peak memory is its own.
        with _recording_failure("training step", failures):
            state, step = _time_training(cfg, mesh, init_state, make_step)
            _print_memory(full, cfg, mesh, step)
            report("checkpoint", partial(_compare_checkpoint, state, mesh, folder / "checkpoints"))
            del state, step
        if utils.attention_kernel(cfg, mesh) != "xla":
            try:
                unfused_cfg = _shrunk(replace(full, attention="xla"), mesh)
                _time_training(unfused_cfg, mesh, init_state, make_step)
            except memory.OutOfMemory:  # Training will use the fused kernel, so the check passes.
                _say_labeled("speed", "out of memory with xla attention")

        net = cfg.model
        params = comparisons.random_params(net)
        report("gradients", partial(comparisons.compare_gradients, cfg, mesh, params, gradients))
        if not net.image_size:
            report("packing", partial(comparisons.compare_packing, net, params))
        report("KV cache", partial(_compare_kv_cache, net, mesh, params))
        report("export", partial(_compare_export, net, mesh, params, folder / "model"))
        hosts.exchange(None)  # All hosts must finish reading before the folder is deleted.
    if failures:
        raise UserError(f"the check failed: {', '.join(failures)}. See the report above.")
    say("All checks passed.")
