"""What a run reports: its summary, the bar, metrics.jsonl, loss.png and wandb, from host 0."""

import io
import math
import statistics
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from PIL import Image
from tqdm import tqdm

import data
import utils
from model import Batch, param_table
from plaintrain import trees
from plaintrain.inputs import images, mixtures, samples
from plaintrain.nn import vision
from plaintrain.perf import memory
from plaintrain.runs.setup import Run
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import console, hosts, storage
from plaintrain.system.console import printable, say, singular

_SHOWN_CHARACTERS = 160
_SPIKE = 1.2  # times the losses around it, at least


class Diverged(UserError):
    """All hosts raise it at the same step."""


def plot(runs: dict[str, list[dict[str, Any]]], title: str, kind: str = "png") -> bytes:
    """A picture of the training and held-out losses in each named run's rows of metrics.jsonl."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, max(4, len(runs) / 5)), dpi=110)
    kinds = figure.canvas.get_supported_filetypes().keys() - {"pgf", "raw", "rgba"}
    if kind not in kinds:
        raise UserError(f"a picture's name must end in one of {', '.join(sorted(kinds))}.")
    axes, lines = figure.add_subplot(), []
    for number, rows in enumerate(runs.values()):
        colour: Any = f"C{number}" if len(runs) <= 10 else colormaps["turbo"](number / len(runs))
        trained = [row for row in rows if "loss" in row]
        points = [(row["step"], row["loss"]) for row in trained]
        points += [
            (row["max_loss_step"], row["max_loss"])
            for before, row in pairwise(trained)
            if row.get("max_loss", 0) > _SPIKE * max(before["loss"], row["loss"])
        ]
        held_out = [(row["step"], row["eval_loss"]) for row in rows if "eval_loss" in row]
        draw = partial(axes.plot, color=colour, linewidth=1, markersize=3)
        draw(*np.reshape(sorted(points), (-1, 2)).T, alpha=0.4 / len(runs) ** 0.4)
        lines += draw(*np.reshape(held_out, (-1, 2)).T, marker="os^"[number % 3])
    axes.set(xlabel="step", ylabel="loss in nats: training (faint) and held out")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    if any(runs):
        legend = axes.legend(
            lines, map(printable, runs), loc="upper left", bbox_to_anchor=(1, 1), fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(picture := io.BytesIO(), format=kind, bbox_inches="tight")
    return picture.getvalue()


def profiled(run: Run, batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """The `count` `batches` of a loop. The updates on --profile of them are traced."""
    if run.cfg.profile and count > 0:
        yield from islice(batches, min(2, count - 1))  # These compile and warm up.
        jax.block_until_ready(jax.live_arrays())
        with jax.profiler.trace(run.local / "profile"):
            yield from islice(batches, run.cfg.profile)
            jax.block_until_ready(jax.live_arrays())
        say(f"The trace is in {run.local / 'profile'}; open it with xprof or Perfetto.")
    yield from batches


def _most_tokens_per_s(run: Run) -> float | None:
    """The target tokens a second that would be an `mfu` of 1, if the devices' peak is known."""
    if (chip := memory.chip(jax.devices()[0])) is None:
        return None
    row = data.eval_row(run.train_rows, 0)
    return jax.device_count() * chip.flops * len(row.tokens) / memory.per_row(run.cfg.model, row)


def _one_line(text: str, *, end: bool) -> str:
    """The start or the `end` of `text`, quoted so that any terminal can show it."""
    if len(text) > _SHOWN_CHARACTERS:
        text = "..." + text[-_SHOWN_CHARACTERS:] if end else text[:_SHOWN_CHARACTERS] + "..."
    return repr(text)


class Tracker:
    """A run's wandb run. Whatever goes wrong there is said once, and training goes on without."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_on = run, run.cfg.wandb != "disabled"
        self._logger: Any = None

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action() if self._is_on else None
        except Exception as error:
            self._is_on = False
            say(f"Warning: wandb failed ({error!r}). metrics.jsonl still gets every row.")
            with suppress(Exception, SystemExit):  # Else it fails again, loudly, at the exit.
                sys.modules["wandb"].teardown()

    def __enter__(self) -> Self:
        run = self._run
        start = partial(utils.start_wandb, run.cfg, run.id, run.out.resolve().name, run.local)
        self._logger = self._attempt(lambda: start(steps=run.steps))
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._attempt(lambda: self._logger.finish(exit_code=int(kind is not None)))

    def log(self, row: dict[str, Any]) -> None:
        """Send a row of metrics. Each number of a list gets a curve of its own."""
        leaves = jax.tree.leaves_with_path(row, is_leaf=lambda value: value is None)
        flat = {jax.tree_util.keystr(at, simple=True, separator="/"): x for at, x in leaves}
        self._attempt(lambda: self._logger.log(flat))

    def log_predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Send `records` as a table."""
        self._attempt(
            lambda: self._logger.log({"step": step, "predictions": _wandb_table(records)})
        )


def _wandb_table(records: list[dict[str, str]]) -> Any:
    import wandb

    def cell(name: str, text: str) -> Any:
        if name != "image":
            return text
        return wandb.Image(Image.fromarray(images.load_image(Path(text), 224)))

    rows = [[cell(*item) for item in record.items()] for record in records]
    return wandb.Table(list(records[0]), rows)


class Reporter:
    """Reports a run that goes on after `start` updates, until its `with` is left."""

    def __init__(self, run: Run, start: int) -> None:
        self._run, self._start, self._open = run, start, ExitStack()
        self._most_tokens_per_s = _most_tokens_per_s(run)
        self._bar: tqdm | None = None
        self._rows: list[dict[str, Any]] = []
        self._recent: deque[float] = deque(maxlen=20)
        self._journals: dict[str, storage.Journal] = {}
        self._waited = 0.0
        self._since_row: Any = Counter()  # steps, tokens, seconds and those waited for data
        self._since_warm: Any = Counter()

    def __enter__(self) -> Self:
        if hosts.is_first():
            self._open_logs(self._run)
        self.start_clock()
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        # Hosts that leave together wait here while wandb closes. At their exit, they would give up.
        with hosts.failing_together() if kind in (None, Diverged) else nullcontext():
            self._open.__exit__(kind, *error)

    def _open_logs(self, run: Run) -> None:
        run.local.mkdir(parents=True, exist_ok=True)
        self._tracker = self._open.enter_context(Tracker(run))
        for name in "metrics", "predictions":
            file = f"{name}.jsonl"
            self._journals[name] = storage.Journal(run.out / file, run.local / file, self._start)
            self._open.callback(self._journals[name].flush)
        self._rows, self._drawn = list(self._journals["metrics"].earlier), time.monotonic()
        self._open.callback(self._draw)

    def _draw(self) -> None:
        try:
            storage.write(self._run.out / "loss.png", plot({"": self._rows}, self._run.cfg.preset))
        except (ImportError, OSError, TypeError, ValueError) as error:
            say(f"Warning: the loss curves are not drawn ({error}).")
        self._drawn = time.monotonic()

    def _log(self, row: dict[str, Any]) -> None:
        if hosts.is_first():
            self._journals["metrics"].add(row)
            self._tracker.log(row)
            self._rows.append(row)

    def latest(self) -> dict[str, Any]:
        """The last value of each metric, on the first host."""
        return {name: value for row in self._rows for name, value in row.items()}

    def flush(self) -> None:
        """Call before a save, so that a step which has a checkpoint has all its metrics stored."""
        for journal in self._journals.values():
            journal.flush()
        if hosts.is_first() and time.monotonic() - self._drawn > 60:
            self._draw()

    def start_clock(self) -> None:
        """Leave the time since the last update, spent evaluating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def wait_for(self, unread: Sequence[tuple[int, Any]], batch: futures.Future) -> Any:
        """Its result. The devices wait for it too, once the `unread` steps' metrics are there."""
        while unread and not unread[-1][1]["loss"].is_ready() and not batch.done():
            futures.wait([batch], timeout=0.001)
        if not batch.done():
            began = time.perf_counter()
            futures.wait([batch])
            self._waited += time.perf_counter() - began
        return batch.result()

    def update(self, step: int, metrics: dict[str, Any], tokens_so_far: int) -> bool:
        """Take the metrics of update `step`, and say whether they are filed."""
        row = {"step": step} | metrics
        if row.pop("overflowed", False):
            scale = row["loss_scale"]
            say(f"step {step:,}: skipped, fp16 overflowed at a loss scale of {scale:g}")
        speed = self._speed(step, round(row.pop("tokens")))
        every = self._run.cfg.log_every
        if is_due := step in (1, self._run.steps) or (every > 0 and step % every == 0):
            self._log(row | {"tokens": tokens_so_far} | speed)
            self._since_row.clear()
        mfu = f", MFU {speed['mfu']:.0%}" if "mfu" in speed else ""
        self._show(step, f"loss {row['loss']:.3f}, {speed['tokens_per_s']:,.0f} tokens/s{mfu}")
        self._mind_a_spike(step, row["loss"])
        return is_due

    def _mind_a_spike(self, step: int, loss: float) -> None:
        if len(self._recent) >= 10:
            usual = statistics.median(self._recent)
            spread = statistics.median(abs(each - usual) for each in self._recent)
            if loss > max(_SPIKE * usual, usual + max(6 * spread, 0.1)):
                say(f"step {step:,}: loss {loss:.3f} after {usual:.3f}; see --show-batch {step}")
        self._recent.append(loss)

    def _speed(self, step: int, tokens: int) -> dict[str, float]:
        """The mean speed since the last training row."""
        since, before = self._since_row, self._clock
        self.start_clock()
        own = {"steps": 1, "tokens": tokens, "seconds": self._clock - before}
        own["waited"], self._waited = self._waited, 0.0
        since.update(own)
        if step > self._start + 2:  # The first two compile.
            self._mind_the_waiting(own)
        speed, most = since["tokens"] / since["seconds"], self._most_tokens_per_s
        times = {"step_time": since["seconds"] / since["steps"]}
        times["data_wait"] = round(since["waited"] / since["seconds"], 2)
        return {"tokens_per_s": speed} | times | ({"mfu": speed / most} if most else {})

    def _mind_the_waiting(self, own: dict[str, float]) -> None:
        (total := self._since_warm).update(own)
        if total["steps"] >= 8 and total["waited"] > max(0.05 * total["seconds"], 0.5):
            say(
                f"Warning: the devices wait for data {total['waited'] / total['seconds']:.0%} of "
                "the time. More --data-workers help, if the host has cores to spare."
            )
            total["waited"] = -math.inf  # so that it never passes again

    def _show(self, step: int, text: str) -> None:
        if self._bar is None:  # Made late, so that compiling does not count in the time left.
            steps = self._run.steps
            bar = console.progress_bar("training", steps, initial=step, unit="step", postfix=text)
            self._bar = self._open.enter_context(bar)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)

    def epoch(self, step: int, loss: float) -> None:
        """File the mean `loss` of the epoch that update `step` ends."""
        epoch = self._run.epoch(step)
        self._log({"step": step, "epoch": epoch, "epoch_loss": loss})
        say(f"step {step:,}: epoch {epoch} had a mean loss of {loss:.4f}")

    def evaluation(
        self, step: int, metrics: dict[str, Any], accuracies: dict[str, float] | None = None
    ) -> None:
        """Show and file the held-out `metrics` after `step` updates, and those of --benchmarks."""
        row = {f"eval_{k}": v for k, v in metrics.items() if k != "tokens"} | (accuracies or {})
        if row and hosts.is_first():
            self._file_scores({"step": step} | row, tuple(accuracies or {}))
        said = []
        if metrics:
            losses = {"held-out loss": "loss"} | {name: f"{name}_loss" for name in vision.NAMES}
            own = [key for key in metrics if key.startswith(mixtures.PREFIX)]
            losses |= {key.partition("_")[2]: key for key in own}
            losses |= {"perplexity": "perplexity", "bits per byte": "bits_per_byte"}
            said = [f"{name} {metrics[key]:.4f}" for name, key in losses.items() if key in metrics]
            said.append(f"accuracy {metrics['accuracy']:.1%}")
            if self._run.custom_loss:
                others = metrics.keys() - {*losses.values(), "accuracy", "tokens"}
                said += [f"{key} {np.mean(metrics[key]):.4f}" for key in sorted(others)]
        said += [f"{name} {value:.1%}" for name, value in (accuracies or {}).items()]
        if said:
            say(f"step {step:,}: {', '.join(said)}")

    def _file_scores(self, row: dict[str, Any], benchmarks: tuple[str, ...]) -> None:
        """A step that is evaluated again keeps one row, with the latest of each score."""

        def is_its(old: dict[str, Any]) -> bool:
            return old["step"] == row["step"] and "loss" not in old and "epoch" not in old

        filed = {name: old[name] for old in filter(is_its, self._rows) for name in old}
        # Other devices add up in another order.
        is_same = math.isclose(filed.get("eval_loss", 0), row.get("eval_loss", 0), rel_tol=1e-5)
        if filed and is_same and all(filed.get(name) == row[name] for name in benchmarks):
            return
        if filed:
            self._rows = [old for old in self._rows if not is_its(old)]
            self._journals["metrics"].drop(is_its)
        self._log({k: v for k, v in filed.items() if not k.startswith(benchmarks)} | row)

    def predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Show and file what the model generates after `step` updates."""
        # A decoder's prediction follows from the end of its input.
        ends = ("image",) if self._run.cfg.model.encoder_layers else ("input",)
        for record in records:
            lines = (f"  {k:<11}{_one_line(text, end=k in ends)}\n" for k, text in record.items())
            say("".join(lines))
        if not (records and hosts.is_first()):
            return
        if all(row["step"] != step for row in self._journals["predictions"].earlier):
            for record in records:
                self._journals["predictions"].add({"step": step} | record)
            self._tracker.log_predictions(step, records)


# --- What a run says before its first step ---


def _table(lines: dict[str, str]) -> str:
    return "\n".join(
        f"{name:<10}{line if name == 'output' else singular(line)}" for name, line in lines.items()
    )


def _describe_model(cfg: Config) -> str:
    model = cfg.model
    layers = f"{model.encoder_layers}+{model.decoder_layers}".removeprefix("0+")
    parts = [
        f"{trees.size(param_table(model)):,} parameters",
        f"{layers} layers of width {model.width}",
        f"{model.heads} heads of {model.head_size}",
        f"MLP width {model.mlp_width}",
    ]
    if model.experts:
        parts.append(f"{model.experts_per_token} of {model.experts} experts")
    if model.image_size:
        frozen = " by a frozen encoder" if model.freeze_image_encoder else ""
        parts.append(
            f"pictures of {model.image_size} pixels as {model.image_tokens} tokens{frozen}"
        )
    parts.append(f"vocabulary {model.vocab_size:,}")
    if model.vision_codes:
        parts.append(f"{model.vision_codes:,} vision codes, {model.frame_codes} a frame")
    if model.lora_rank:
        trained = trees.size(param_table(model), frozen=False)
        parts.append(f"LoRA of rank {model.lora_rank} trains {trained:,}")
    origin = cfg.branch or cfg.init
    return ", ".join(parts + ([f"from {origin}"] if origin else []))


def describe_devices(cfg: Config, mesh: Mesh) -> str:
    """Their kind and number, and how the step will use them."""
    parts = [f"{mesh.size} x {mesh.devices.flat[0].device_kind}", utils.precision(cfg, mesh)]
    if jax.process_count() > 1:
        parts.append(f"on {jax.process_count()} hosts")
    sizes = {"FSDP": utils.fsdp_size(mesh), "layers split": utils.tensor_size(mesh)}
    if splits := " and ".join(f"{name} over {size}" for name, size in sizes.items() if size > 1):
        table = param_table(cfg.model)
        places = jax.tree.leaves(utils.shardings(table, cfg.model, mesh))
        pairs = zip(jax.tree.leaves(table), places, strict=True)
        held = sum(math.prod(place.shard_shape(spec.shape)) for spec, place in pairs)
        parts.append(f"{splits}: each holds {held / trees.size(table):.1%}")
    if (seq := utils.ring_size(mesh)) > 1:
        parts.append(f"each row on a ring of {seq}")
    parts.append(f"{utils.attention_kernel(cfg, mesh)} attention")
    return ", ".join(parts)


def _describe_batch(cfg: Config, rows: int, most: str = "") -> str:
    micro = f" in {cfg.micro_batches} micro-batches" if cfg.micro_batches > 1 else ""
    return f"{rows} rows x {most}{cfg.seq_len} tokens{micro}"


def _describe_layout(net: ModelConfig) -> str:
    layers = "unrolled" if net.unroll else "scanned"
    return f"layers {layers}, remat {net.remat}, loss chunk {net.loss_chunk}"


def _scored(counts: dict[str, int]) -> dict[str, str]:
    each = [f"{name}, {count:,} questions" for name, count in counts.items()]
    return {"scored": "; ".join(each)} if each else {}


def of_plan(cfg: Config, mesh: Mesh) -> str:
    """The part that needs no data."""
    lines = {"devices": describe_devices(cfg, mesh), "model": _describe_model(cfg)}
    step = f"{_describe_batch(cfg, cfg.batch_size or 0)}, {cfg.optim.name}"
    return _table(lines | {"a step": step, "layout": _describe_layout(cfg.model)})


def summary(run: Run, start: int) -> str:
    """What is about to happen after `start` updates, and each choice that was made for the user."""

    def describe(*arguments: Any) -> str:
        return f"\n{'':12}".join(run.text.describe(*arguments))

    drawn = max(run.steps - run.data_start, 0) * run.batch_size
    cfg, epochs = run.cfg, drawn / run.train_rows.count
    devices = describe_devices(cfg, run.mesh)
    most, counts = "up to " * run.text.paired, {k: len(v) for k, v in run.benchmarks.items()}
    if run.only_evaluates:
        lines = {"devices": devices, "model": _describe_model(cfg)}
        if run.text.evaluated:
            source = "" if cfg.eval_data else "of the built-in sample (see --eval-data), "
            lines["text"] = source + describe(run.text.evaluated, run.eval_rows)
        return "\n".join([_table(lines | _scored(counts) | {"output": str(run.out)}), *run.notes])
    lines = {
        "devices": devices,
        "model": _describe_model(cfg),
        "data": describe(run.text.split.training, run.train_rows, drawn),
        "held out": describe(run.text.evaluated, run.eval_rows),
        **_scored(counts),
        "steps": f"{run.steps:,} of {_describe_batch(cfg, run.batch_size, most)} "
        f"({epochs:.1f} epochs), {cfg.optim.name} at {cfg.optim.lr:g}",
        "layout": _describe_layout(cfg.model),
        "output": str(run.out),
    }
    notes = list(map(singular, run.notes))
    if run.local != run.out:
        notes.append(f"wandb, jax-smi and --profile keep their files in {run.local}.")
    if own := run.custom_loss:
        notes.append(f"It minimises {own.name}, which also chooses the best step.")
    if not cfg.data:
        notes.append(f"No --data was given, so this trains on {samples.describe(cfg)}.")
    if start:
        notes.append(f"Resuming from the checkpoint of step {start:,}.")
    return "\n".join([_table(lines), *notes])
