"""Devices and reporting: the mesh, the precision, jax-smi, metrics and the progress bar."""

import atexit
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import attention
import curves
import data
import flops
import hosts
import modalities
import storage
import summary
from config import Config, ModelConfig, UserError
from layers import Compute, scan_layers
from model import Batch, count_params, param_table
from prepare import cache_folder
from run import Run
from tokenizer import printable
from tracking import Tracker

# The type of the activations, and how exact a product of float32 matrices is. Unless told
# otherwise, accelerators round its inputs.
_PRECISIONS = {
    "fp32": ("float32", "highest"),
    "tf32": ("float32", "tensorfloat32"),
    "bf16": ("bfloat16", "default"),
    "fp16": ("float16", "default"),
}
_SHOWN_CHARACTERS = 160
_MEMORY_SECONDS = 1

# --- Devices ---


def make_mesh(devices: list[Any] | None = None, *, fsdp: int = 1, seq: int = 1) -> Mesh:
    """`devices`, or all: the model's copies on "data", its shards on "fsdp", a row on "seq"."""
    devices = devices or jax.devices()
    left, what = len(devices), f"the number of devices, {len(devices)}"
    for flag, size in ("--mesh.seq", seq), ("--mesh.fsdp", fsdp):
        if size and left % size:
            fitting = " or ".join(str(n) for n in range(1, left + 1) if left % n == 0)
            raise UserError(f"{flag} {size} does not divide {what}; give {fitting}.")
        if seq > 1:
            left = len(devices) // seq
            what = f"{left}, which is {len(devices)} devices over --mesh.seq {seq}"
    shape = (left // fsdp, fsdp, seq) if fsdp else (1, left, seq)
    return jax.make_mesh(shape, ("data", "fsdp", "seq"), (AxisType.Auto,) * 3, devices=devices)


def fsdp_size(mesh: Mesh) -> int:
    """How many devices share one copy of the model."""
    return mesh.shape.get("fsdp", 1)


def shardings(tree: Any, cfg: ModelConfig, mesh: Mesh) -> Any:
    """Where each array of `tree` lies: like the parameter of its shape, else on every device."""
    specs = jax.tree.leaves(param_table(cfg))
    by_shape = {spec.shape: spec.partition(fsdp_size(mesh)) for spec in specs}
    return jax.tree.map(lambda x: NamedSharding(mesh, by_shape.get(x.shape, P())), tree)


def precision(cfg: Config, mesh: Mesh) -> str:
    """`cfg.precision`, with "auto" settled for these devices."""
    if cfg.precision != "auto":
        return cfg.precision
    return "fp32" if mesh.devices.flat[0].platform == "cpu" else "bf16"


def attention_kernel(cfg: Config, mesh: Mesh) -> attention.KernelName:
    """`cfg.attention`, settled for these devices."""
    device, length = mesh.devices.flat[0], cfg.model.image_tokens + cfg.seq_len
    if cfg.attention == "splash" and device.platform == "cpu":
        return "interpreted splash"
    ring = data.ring_size(mesh)
    best = attention.best_kernel(cfg.model, device, precision(cfg, mesh), length, ring)
    if cfg.attention == "splash" and best != "splash":
        raise UserError("--attention splash needs a TPU from v4 on and bf16; give auto instead.")
    return "xla" if cfg.attention == "xla" else best


@contextmanager
def computing(cfg: Config, mesh: Mesh) -> Iterator[Compute]:
    """Inside, products have the precision that `cfg` asks for. It gives the rest of that too."""
    dtype, matmuls = _PRECISIONS[precision(cfg, mesh)]
    fsdp, kernel = fsdp_size(mesh), attention_kernel(cfg, mesh)
    scan = partial(scan_layers, trusting=fsdp == 1 and kernel != "xla")
    with jax.default_matmul_precision(matmuls):
        yield Compute(dtype, fsdp, scan, data.ring_size(mesh), kernel)


def track_memory(folder: Path) -> Callable[[], None]:
    """Keep a profile for `jax-smi --dir_prefix FOLDER` fresh. It gives a function that stops that.

    jax-smi's own thread cannot be stopped, and aborts a process that ends while it is inside JAX.
    """
    if not hosts.is_first():
        folder = folder.with_name(f"{folder.name}-{jax.process_index()}")
    folder.mkdir(parents=True, exist_ok=True)
    draft, ended = folder.resolve() / "memory.prof.new", threading.Event()

    def refresh() -> None:
        while True:
            jax.profiler.save_device_memory_profile(draft)
            draft.replace(draft.with_name("memory.prof"))
            if ended.wait(_MEMORY_SECONDS):
                return

    def stop() -> None:
        ended.set()
        thread.join(10)  # Not for ever: the devices may be stuck, as after another host's death.

    thread = threading.Thread(target=refresh, name="jax-smi", daemon=True)
    thread.start()
    atexit.register(stop)
    return stop


def keep_compiled_steps(cfg: Config) -> None:
    """Turn on JAX's persistent cache, unless the user has chosen a folder for it.

    Of several hosts only the first writes there, so they gain nothing without a shared one.
    """
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if cfg.compilation_cache and jax.process_count() == 1 and not chosen:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cfg) / "compiled"))


def profiled(run: Run, batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """The `count` `batches` of a loop. The updates on --profile of them are traced."""
    if run.cfg.profile and count > 0:
        yield from islice(batches, min(2, count - 1))  # These compile and warm up.
        jax.block_until_ready(jax.live_arrays())
        with jax.profiler.trace(run.local / "profile"):
            yield from islice(batches, run.cfg.profile)
            jax.block_until_ready(jax.live_arrays())
        tqdm.write(f"The trace is in {run.local / 'profile'}; open it with xprof or Perfetto.")
    yield from batches


def describe_devices(cfg: Config, mesh: Mesh) -> str:
    """Their kind and number, and how the step will use them."""
    parts = [f"{mesh.size} x {mesh.devices.flat[0].device_kind}", precision(cfg, mesh)]
    if jax.process_count() > 1:
        parts.append(f"on {jax.process_count()} hosts")
    if (fsdp := fsdp_size(mesh)) > 1:
        specs = jax.tree.leaves(param_table(cfg.model))
        held = sum(math.prod(s.shape) / (fsdp if s.partition(fsdp) else 1) for s in specs)
        parts.append(f"FSDP over {fsdp}: each holds {held / count_params(cfg.model):.1%}")
    if (seq := data.ring_size(mesh)) > 1:
        parts.append(f"each row on a ring of {seq}")
    parts.append(f"{attention_kernel(cfg, mesh)} attention")
    return ", ".join(parts)


def print_summary(run: Run, mesh: Mesh, start: int) -> None:
    """Say what is about to happen, and every choice that was made for the user."""
    print(summary.of_run(run, describe_devices(run.cfg, mesh), start), flush=True)


# --- Metrics ---


def due(step: int, every: int | str, last: int, ends_epoch: bool = False) -> bool:
    """Whether a thing is due: at the last step, and every "epoch" or so many steps (0: never)."""
    return step == last or (
        ends_epoch if isinstance(every, str) else every > 0 and step % every == 0
    )


def _most_tokens_per_s(run: Run) -> float | None:
    """The target tokens a second that would be an `mfu` of 1, if the devices' peak is known."""
    if (chip := flops.chip(jax.devices()[0])) is None:
        return None
    row = data.eval_row(run.train_rows, 0)
    return jax.device_count() * chip.flops * len(row.tokens) / flops.per_row(run.cfg.model, row)


def _one_line(text: str, *, end: bool) -> str:
    """The start or the `end` of `text`, quoted so that any terminal can show it."""
    if len(text) > _SHOWN_CHARACTERS:
        text = "..." + text[-_SHOWN_CHARACTERS:] if end else text[:_SHOWN_CHARACTERS] + "..."
    return printable(repr(text))


def progress_bar(label: str, total: int, **options: Any) -> tqdm:
    """A bar that redraws seldom when it goes to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=label, total=total, mininterval=interval, dynamic_ncols=True, **options)


class Reporter:
    """Takes each update's and evaluation's metrics to the bar, metrics.jsonl, loss.png and wandb.

    Every host checks them, so that all stop at the same step. Only the first files them.
    """

    def __init__(self, run: Run, start: int, progress: dict[str, Any] | None = None) -> None:
        self._run, self._start, self._open = run, start, ExitStack()
        self._most_tokens_per_s = _most_tokens_per_s(run)
        # The counters that a checkpoint must carry for a resumed run to report the same.
        self.progress = progress or {"tokens": 0, "epoch_loss_sum": 0.0, "epoch_tokens": 0}
        self._saved = start  # the step of the latest checkpoint; 0 is none

    def __enter__(self) -> "Reporter":
        self._evaluated: set[int] = set()
        self._bar: tqdm | None = None
        self._journals: dict[str, storage.Journal] = {}
        if hosts.is_first():
            self._open_logs(self._run)
        self._since_row = {"steps": 0, "tokens": 0, "seconds": 0.0}
        self.start_clock()
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    def _open_logs(self, run: Run) -> None:
        run.local.mkdir(parents=True, exist_ok=True)
        self._tracker = self._open.enter_context(Tracker(run))
        for name in "metrics", "predictions":
            file = f"{name}.jsonl"
            self._journals[name] = storage.Journal(run.out / file, run.local / file, self._start)
            self._open.callback(self._journals[name].flush)
        self._rows, self._drawn = list(self._journals["metrics"].earlier), time.monotonic()
        self._evaluated = {row["step"] for row in self._rows if "eval_loss" in row}
        self._open.callback(self._draw)

    def _draw(self) -> None:
        try:
            storage.write(self._run.out / "loss.png", curves.draw(self._rows, self._run.cfg.preset))
        except (ImportError, OSError) as error:
            tqdm.write(f"Warning: the loss curves are not drawn ({error}).")
        self._drawn = time.monotonic()

    def _log(self, row: dict[str, Any]) -> None:
        if hosts.is_first():
            self._journals["metrics"].add(row)
            self._tracker.log(row)
            self._rows.append(row)

    def saving(self, step: int) -> None:
        """Call before a save, so that a step which has a checkpoint has all its metrics stored."""
        for journal in self._journals.values():
            journal.flush()
        if hosts.is_first() and time.monotonic() - self._drawn > 60:
            self._draw()
        self._saved = step

    def _stop_unless_finite(self, step: int, metrics: dict[str, Any]) -> None:
        if bad := [f"{k} is {v}" for k, v in metrics.items() if v and not math.isfinite(v)]:
            folder = self._run.out / "checkpoints" / str(self._saved)
            last = (
                f"The last good checkpoint is {folder}"
                if self._saved
                else "There is no checkpoint yet"
            )
            mend = " or --precision bf16" if self._run.cfg.precision == "fp16" else ""
            raise UserError(
                f"training diverged at step {step} ({', '.join(bad)}); nothing of it was saved. "
                f"{last}. Try a lower --optim.lr{mend}."
            )

    def start_clock(self) -> None:
        """Leave the time since the last update, spent evaluating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def update(self, step: int, device_metrics: dict[str, jax.Array]) -> None:
        """File the metrics of update `step`. This waits for the update to finish."""
        metrics = {name: value.item() for name, value in jax.device_get(device_metrics).items()}
        metrics = modalities.without_absent(metrics)
        if metrics.pop("overflowed", False):
            metrics["grad_norm"] = None
            scale = metrics["loss_scale"]
            tqdm.write(f"step {step:,}: skipped, fp16 overflowed at a loss scale of {scale:g}")
        self._stop_unless_finite(step, metrics)
        tokens = round(metrics.pop("tokens"))
        self.progress["tokens"] += tokens
        speed = self._speed(tokens)
        if step == 1 or due(step, self._run.cfg.log_every, self._run.steps):
            self._log({"step": step, **metrics, "tokens": self.progress["tokens"], **speed})
            self._since_row = dict.fromkeys(self._since_row, 0)
        mfu = f", MFU {speed['mfu']:.0%}" if "mfu" in speed else ""
        self._show(step, f"loss {metrics['loss']:.3f}, {speed['tokens_per_s']:,.0f} tokens/s{mfu}")
        self._add_to_epoch(step, metrics["loss"], tokens)

    def _speed(self, tokens: int) -> dict[str, float]:
        """The mean speed since the last training row."""
        since, before = self._since_row, self._clock
        self.start_clock()
        since["steps"] += 1
        since["tokens"] += tokens
        since["seconds"] += self._clock - before
        speed, most = since["tokens"] / since["seconds"], self._most_tokens_per_s
        mfu = {"mfu": speed / most} if most else {}
        return {"tokens_per_s": speed, "step_time": since["seconds"] / since["steps"]} | mfu

    def _show(self, step: int, text: str) -> None:
        if self._bar is None:  # Made late, so that compiling does not count in the time left.
            bar = progress_bar("training", self._run.steps, initial=step, unit="step", postfix=text)
            self._bar = self._open.enter_context(bar)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)

    def _add_to_epoch(self, step: int, loss: float, tokens: int) -> None:
        """An update that runs on into the next epoch counts for the one that it ends."""
        progress, epoch = self.progress, self._run.epoch(step)
        progress["epoch_loss_sum"] += loss * tokens
        progress["epoch_tokens"] += tokens
        if epoch > self._run.epoch(step - 1):
            mean = progress["epoch_loss_sum"] / max(progress["epoch_tokens"], 1)
            self._log({"step": step, "epoch": epoch, "epoch_loss": mean})
            tqdm.write(f"step {step:,}: epoch {epoch} had a mean loss of {mean:.4f}")
            progress.update(epoch_loss_sum=0.0, epoch_tokens=0)

    def evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """File an evaluation after `step` updates. A step that has one is not filed again."""
        row = {f"eval_{name}": value for name, value in metrics.items()}
        self._stop_unless_finite(step, row)
        if step not in self._evaluated:
            self._log({"step": step} | row)
        loss, accuracy = metrics["loss"], metrics["accuracy"]
        each = [name for name in modalities.NAMES if f"{name}_loss" in metrics]
        parts = "".join(f", {name} {metrics[f'{name}_loss']:.4f}" for name in each)
        tqdm.write(f"step {step:,}: held-out loss {loss:.4f}{parts}, accuracy {accuracy:.1%}")
        sys.stdout.flush()

    def predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Show and file what the model generates after `step` updates."""
        # A decoder's prediction follows from the end of its input.
        ends = ("image",) if self._run.cfg.model.encoder_layers else ("input",)
        for record in records:
            lines = (f"  {k:<11}{_one_line(text, end=k in ends)}\n" for k, text in record.items())
            tqdm.write("".join(lines))
        sys.stdout.flush()
        journal = self._journals.get("predictions")
        if not journal or not records or any(row["step"] == step for row in journal.earlier):
            return
        for record in records:
            journal.add({"step": step} | record)
        self._tracker.log_predictions(step, records)
