"""From a config to a run: every open choice settled, and a folder that belongs to it alone.

Each stage gives something new: a `Place`, a config that suits it, the data, and the `Run`.
"""

import math
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import loky
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

import checkpoint
import convert
import data
import utils
from config import PRESETS
from data import Rows
from model import Batch
from plaintrain import edits
from plaintrain.hf import adapters, families
from plaintrain.inputs import (
    benchmarks,
    cache,
    codebook,
    dataset,
    default_corpora,
    prepared,
    samples,
)
from plaintrain.inputs.benchmarks import Question
from plaintrain.inputs.prepared import Collator, Prepared
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, save_tokenizer
from plaintrain.nn import lora, parallel
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.perf import memory
from plaintrain.runs import edit_checks, folders, migrations, origins, splits
from plaintrain.runs.folders import Record
from plaintrain.runs.origins import Origin
from plaintrain.settings import Config, UserError
from plaintrain.system import hosts, storage, workers
from plaintrain.system.console import silenced

_NEAR = 0.05  # of a usual row's length. SmolLM2's <|im_end|> is at 0.015, and once tuned at 0.15.
_MOST_WORKERS = 32  # Each has a copy of JAX and of the epoch's order in its memory.


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the loop needs."""

    cfg: Config  # with the model's sizes, the batch size and the memory layout resolved
    recorded_cfg: Config  # without the memory layout, which every launch chooses for its devices
    custom_loss: CustomLoss | None  # still without the weights of its frozen model
    mesh: Mesh
    out: Path
    id: str  # the same after a resume
    steps: int
    text: Prepared
    train_rows: Rows
    eval_rows: Rows
    data_start: int  # the step at which the first epoch of those rows begins
    split: splits.Facts
    notes: list[str]  # choices that the user should hear about
    generation: dict[str, Any]  # the result's generation_config.json
    codebook: Any  # what the vision codes look like, if that is known
    origin: Origin | None
    teacher: Origin | None  # the model that is frozen beside a program's loss, if it is loaded
    benchmarks: dict[str, list[Question]]
    only_evaluates: bool  # the model of --init, so there is nothing to export
    has_default_batch_size: bool  # which depends on the devices

    @property
    def batch_size(self) -> int:
        return self.cfg.batch_size or 0

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """For each setting that names content, a hash of that content."""
        found = self.text.fingerprints.copy()
        if self.custom_loss:
            found["loss"] = self.custom_loss.name
        if self.text.collator:
            found["collator"] = self.text.collator.name
            found["rows"] = prepared.hash_of_rows(self.train_rows)
        if self.teacher and self.teacher is not self.origin:
            found["frozen"] = self.teacher.fingerprints["init"]
        return found | (self.origin.fingerprints if self.origin else {})

    @property
    def local(self) -> Path:
        """For files that a bucket cannot hold, because they grow: `out`, or a temporary folder."""
        if not storage.in_bucket(self.out):
            return self.out
        return Path(tempfile.gettempdir()) / f"plaintrain-{self.id}"

    @property
    def batch_shapes(self) -> Batch:
        """Those of a training batch, over all hosts."""
        row = data.train_batch(self.train_rows, 1, self.cfg.seed, 0)
        return jax.tree.map(lambda x: np.broadcast_to(x, (self.batch_size, *x.shape[1:])), row)

    @property
    def eval_sets(self) -> list[Rows]:
        """The held-out rows of each source."""
        each = [rows for _, rows in self.eval_rows.mixed] or [self.eval_rows]
        return [rows for rows in each if rows.count]

    @property
    def workers(self) -> int:
        """Processes that build batches: --data-workers, or else all cores but the loop's own."""
        if self.cfg.data_workers is not None:
            return self.cfg.data_workers
        # A CPU's step needs all cores itself, and a program's own rows may not survive a copy.
        if self.mesh.devices.flat[0].platform == "cpu" or self.text.own_rows:
            return 0
        return min(loky.cpu_count() - 1, _MOST_WORKERS)

    def epoch(self, step: int) -> int:
        """The passes over the data that are whole after `step` updates."""
        return (step - self.data_start) * self.batch_size // self.train_rows.count

    def ends_epoch(self, step: int) -> bool:
        """Return whether `step` completes a pass over the data."""
        return self.epoch(step) > self.epoch(step - 1)

    def is_due(self, step: int, every: int | str) -> bool:
        """Return True at the last step, and after every "epoch" or so many steps (0 is never)."""
        if step == self.steps:
            return True
        if isinstance(every, str):
            return self.ends_epoch(step)
        return every > 0 and step % every == 0

    def batches(
        self, start: int = 0, end: int | None = None, wait: Callable = Future.result
    ) -> Iterator[Batch]:
        """Those that follow `start` updates, on the devices. Each host builds only its own rows."""
        end = self.steps if end is None else end
        steps = range(start - self.data_start, end - self.data_start)
        own, count = utils.host_rows(self.mesh, self.batch_size), min(self.workers, len(steps))
        load = partial(data.train_batch, self.train_rows, self.batch_size, self.cfg.seed, only=own)
        try:
            built = workers.in_order(load, steps, count) if count else map(load, steps)
            yield from data.prefetch(built, self.mesh, wait)
        except loky.BrokenProcessPool as error:
            raise workers.WorkerDied(
                "a data worker has died. Run the same command to resume. If the host ran out of "
                f"memory, set --data-workers below {count}."
            ) from error

    def eval_batches(self, rows: Rows) -> Iterator[Batch]:
        """All of these held-out `rows`, likewise."""
        own = utils.host_rows(self.mesh, self.batch_size)
        return data.prefetch(data.eval_batches(rows, self.batch_size, only=own), self.mesh)


# --- The place ---


class _Program(NamedTuple):
    """What a program brings in place of the plain data path."""

    rows: Rows | None
    eval_rows: Rows | None
    tokenizer: Tokenizer | None
    collator: Collator | None


class Place(NamedTuple):
    """A run's folder, what that holds already, and what the run starts from."""

    out: Path
    record: Record | None
    done: int  # the step of its latest checkpoint, or 0
    origin: Origin | None


def _place(cfg: Config, out: Path, program: _Program, notes: list[str]) -> Place:
    record = folders.read_record(out)
    if cfg.show_batch is None and not folders.has_weights(out):
        record = None  # There is nothing to resume, so an earlier launch's settings do not bind.
    record = record and migrations.upgraded(cfg, record, program.collator, bool(program.rows))
    done = max(checkpoint.saved_steps(out / "checkpoints"), default=0)
    origin = origins.find(cfg, out, record if done else None, notes)
    if cfg.model.lora_rank and not (origin or record):
        raise UserError("--lora.rank adapts a trained model, and there is none; give it as --init.")
    if origin and origin.weights and origin.init != cfg.init and not (cfg.branch or done):
        notes.append(f"{cfg.init} has no model yet, so --init is {origin.init}.")
    if cfg.preset.startswith("florence2") and not origin:
        notes.append(f"{cfg.preset} is for fine-tuning, and without --init has random weights.")
    return Place(out, record, done, origin)


# --- The model ---


def _batch_size(cfg: Config, mesh: Mesh, notes: list[str]) -> int:
    """It never depends on --accum, which must not change the result."""
    groups = utils.row_groups(mesh)
    rows = cfg.batch_size or cfg.rows_per_accelerator * groups
    if cfg.batch_size is None and mesh.devices.flat[0].platform == "cpu":
        usual, rows = rows, cfg.rows_on_cpu + -cfg.rows_on_cpu % groups
        if rows not in (usual, cfg.rows_per_accelerator):
            notes.append(
                f"On a CPU, a batch is {rows} rows; a TPU chip or a GPU would take "
                f"{cfg.rows_per_accelerator}. --batch-size changes that."
            )
    parts, flag = cfg.micro_batches, "--accum" if cfg.accum > 1 else "--optim.accum"
    if more := -rows % (groups * parts):
        kind = "devices" if groups == mesh.size else "rings (--mesh.seq)"
        kind = "groups of devices (--mesh.tensor)" if utils.tensor_size(mesh) > 1 else kind
        micro = f" x {parts} micro-batches ({flag})" if parts > 1 else ""
        raise UserError(
            f"a batch of {rows} rows does not divide over {groups} {kind}{micro}; "
            f"a run with --batch-size {rows + more} would."
        )
    return rows


def _check_model(cfg: Config, mesh: Mesh, in_files: bool = True) -> None:
    if utils.ring_size(mesh) > 1 and cfg.model.encoder_layers:
        raise UserError(
            "--mesh.seq splits the rows of a decoder, and this is an encoder-decoder; leave it out."
        )
    parallel.check(cfg.model, utils.tensor_size(mesh))
    if cfg.model.freeze_image_encoder and not cfg.model.image_size:
        raise UserError("--model.freeze-image-encoder needs a model that has one.")
    if cfg.pack and cfg.model.image_size:
        raise UserError("a row has only one picture, so this model takes no --pack; leave it out.")
    if cfg.seq_len > cfg.model.max_positions and in_files:  # A program's rows are checked singly.
        fixed = cfg.init and cfg.model.positions == "learned"
        raise UserError(
            f"--seq-len {cfg.seq_len} is past the model's {cfg.model.max_positions} positions; "
            + ("lower it." if fixed else "lower it, or raise --model.max-positions.")
        )


def with_codebook(cfg: Config, origin: Origin | None, in_files: bool = True) -> tuple[Config, Any]:
    """`cfg` with the codes of the codebook that lies beside its data or its origin, if one does."""
    if not cfg.model.vision_codes:
        return cfg, None
    files = []
    with silenced():  # What is left out is said when the data is read.
        if in_files:
            files += (
                dataset.listing(cfg, cfg.data, strict=False).train
                if cfg.data
                else samples.files(cfg)[0]
            )
            files += dataset.listing(cfg, cfg.eval_data, to_validate=True).validation
    places = [origin.folder] if origin else []
    if (book := codebook.find(places + [file.local.parent for file in files])) is None:
        return cfg, None
    model = replace(cfg.model, vision_codes=len(book), frame_codes=book.grid**2)
    if origin and origin.model.vision_codes and model != cfg.model:
        raise UserError(
            f"the data's codebook has {len(book):,} codes, {model.frame_codes} a frame, and "
            f"{origin.flag} {cfg.model.vision_codes:,} and {cfg.model.frame_codes}; "
            "give data in its codes."
        )
    return replace(cfg, model=model), book


def _sized(cfg: Config, batch_size: int | None, vocab_size: int) -> Config:
    """With these where it leaves them open."""
    model = replace(cfg.model, vocab_size=cfg.model.vocab_size or vocab_size)
    return replace(cfg, model=model, batch_size=cfg.batch_size or batch_size)


def _as_recorded(cfg: Config, out: Path, record: Record) -> Config:
    """With what it leaves open as the run in `out` settled it. All else must agree."""
    sized = _sized(cfg, record.config.batch_size, record.config.model.vocab_size)
    if sized.model.lora_rank and not sized.model.lora_tokens:
        tokens = record.config.model.lora_tokens
        sized = replace(sized, model=replace(sized.model, lora_tokens=tokens))
    # Weights that are known by their content may move.
    init = cfg.init if cfg.init and "init" in record.fingerprints else record.config.init
    folders.refuse(out, folders.differences(sized, replace(record.config, init=init)))
    if cfg.show_batch is None:
        folders.protect_result(out)
    return sized


def _before_data(asked: Config, mesh: Mesh, place: Place, notes: list[str], in_files: bool) -> Any:
    """The config with all but the vocabulary settled, and the codebook."""
    (out, record, _, origin), platform = place, mesh.devices.flat[0].platform
    before = record or (origin and origin.record)
    fed = default_corpora.with_default(asked, platform, before.config if before else None)
    fed = migrations.as_begun(fed, record, notes)
    inherited = origins.applied(fed, origin, notes) if origin else fed
    _check_model(inherited, mesh, in_files)
    coded, book = with_codebook(inherited, origin, in_files)
    known = _as_recorded(coded, out, record) if record else coded
    folders.refuse_other_content(out, record, origin.fingerprints if origin else {})
    return _sized(known, _batch_size(known, mesh, notes), 0), book


def without_data(asked: Config, mesh: Mesh) -> Config:
    """A fresh run's settled config, without reading data or weights."""
    origin = origins.of_init(asked, weights=False) if asked.init and not asked.branch else None
    _check_model(cfg := origins.applied(asked, origin, []) if origin else asked, mesh)
    return _sized(cfg, _batch_size(cfg, mesh, []), cfg.model.vocab_size or dataset.most_ids(cfg))


def _vocab_size(cfg: Config, text: Prepared) -> int:
    needed, tokenizer = text.tokenizer.vocab_size, text.tokenizer
    if cfg.init:  # An added token that the data lacks needs no row, as bart-large-cnn's <mask>.
        spare = set(tokenizer.backend.get_added_tokens_decoder())
        spare -= {tokenizer.bos, tokenizer.eos, tokenizer.image}
        spare -= set() if text.paired else {tokenizer.mask}
        while needed - 1 in spare:
            needed -= 1
    # On a device, an id past the table gives no error, only a wrong row.
    if 0 < cfg.model.vocab_size < needed:
        raise UserError(
            f"the tokenizer has {needed:,} ids, and the model only {cfg.model.vocab_size:,}; "
            + ("choose another --init." if cfg.init else "raise --model.vocab-size.")
        )
    return needed


def _controls_said(text: Prepared, rows: Rows) -> list[int]:
    """A decoder's added tokens among the targets of a sample of `rows`, and a turn's end."""
    if not text.tokenizer.for_decoder:
        return []
    sample = (data.eval_row(rows, n) for n in range(0, rows.count, -(-rows.count // 64)))
    said = {id for row in sample for id in row.targets[row.weights > 0].tolist()}
    said |= {text.turn_end} if text.has_chats else set()
    return sorted(said & text.tokenizer.backend.get_added_tokens_decoder().keys())


def _with_lora_tokens(cfg: Config, origin: Origin, said: list[int], turn_end: int | None) -> Config:
    """A frozen head cannot learn to say a token that it never has, such as the end of a turn."""
    adapter = adapters.read(origin.folder)
    if not (origin.weights and said) or (adapter and adapter.others):  # That has trained its own.
        return cfg
    squares_V = np.einsum("vd,vd->v", head_VD := origin.weights.head(lora.base(cfg.model)), head_VD)
    distances_VN = squares_V[:, None] + squares_V[said] - 2 * head_VD @ head_VD[said].T
    alike_N = (distances_VN < _NEAR**2 * np.median(squares_V)).sum(0)
    ids = [id for id, count in zip(said, alike_N, strict=True) if count > 1]
    ends = np.ravel(origin.generation.get("eos_token_id", said))
    ids = [id for id in said if id in ids or (id == turn_end and id not in ends)]
    return replace(cfg, model=replace(cfg.model, lora_tokens=tuple(ids)))


def _with_frozen_cfg(
    loss: CustomLoss, cfg: Config, mesh: Mesh, teacher: Origin | None, text: Prepared
) -> CustomLoss:
    """Give a custom loss the architecture of its frozen model, unless that is LoRA's own base."""
    if not loss.frozen or (cfg.model.lora_rank and loss.frozen in (True, cfg.init)):
        return loss
    if loss.frozen is True or not teacher:
        return replace(loss, frozen_cfg=lora.base(cfg.model))
    frozen_cfg = lora.base(teacher.model)
    parallel.check(frozen_cfg, utils.tensor_size(mesh))
    ours = theirs = text.tokenizer
    if teacher.tokenizer:
        theirs = load_tokenizer(teacher.tokenizer, for_decoder=ours.for_decoder)
    kinds = {(not m.encoder_layers, m.image_size, m.vision_codes) for m in (frozen_cfg, cfg.model)}
    if len(kinds) > 1 or theirs.backend.get_vocab() != ours.backend.get_vocab():
        raise UserError(f"{loss.frozen} is of another kind than the run, or has another tokenizer.")
    is_short = not (text.own_rows or text.collator) and frozen_cfg.max_positions < cfg.seq_len
    if is_short or frozen_cfg.vocab_size < _vocab_size(cfg, text):
        raise UserError(f"{loss.frozen} has too few ids or positions for these rows.")
    return replace(loss, frozen_cfg=frozen_cfg)


# --- The length ---


def targets_per_row(rows: Rows, seq_len: int) -> float:
    """The mean over rows from all over the data set, of about a million tokens in all."""
    if rows.mixed:
        each = [targets_per_row(own, seq_len) for _, own in rows.mixed]
        return float(np.average(each, weights=[float(weight) for weight, _ in rows.mixed]))
    sample = range(0, rows.count, math.ceil(rows.count * seq_len / 2**20))
    return float(np.mean([rows.build(n, np.random.default_rng(0)).weights.sum() for n in sample]))


def _data_start(run: Run, place: Place) -> int:
    """A branch begins the epochs of other data anew, and goes on with those of the same."""
    if place.record or not (place.origin and place.origin.record):
        return place.record.data_start if place.record else 0
    parent, step, count = place.origin.record, place.origin.step, run.train_rows.count
    is_same = run.text.fingerprints["data"] == parent.fingerprints["data"]
    if not is_same or run.cfg.data_weights != parent.config.data_weights:
        return step
    rows = (step - parent.data_start) * (parent.config.batch_size or 0)
    return step - round(rows * count / (parent.rows or count) / run.batch_size)


def _with_length(run: Run, place: Place) -> Run:
    cfg, rows, start, steps = run.cfg, run.train_rows, _data_start(run, place), run.cfg.steps or 0
    if cfg.epochs:
        steps = max(start + math.ceil(cfg.epochs * rows.count / run.batch_size), 1)
    if cfg.tokens:
        steps = math.ceil(cfg.tokens / (run.batch_size * targets_per_row(rows, cfg.seq_len)))
    if steps and not cfg.steps:
        steps = max(steps, migrations.least_steps(place.record, place.done))
    if steps >= 2**31:
        raise UserError(f"the run would have {steps:.3g} steps; lower --tokens or --epochs.")
    if place.origin and 0 < steps <= place.origin.step:
        raise UserError(
            f"--branch {cfg.branch} starts at step {place.origin.step:,}, and the run would end at "
            f"{steps:,}, counted from 0. Give it more --steps, --epochs or --tokens."
        )
    if 0 < steps < (warmup := cfg.optim.warmup_steps):
        run.notes.append(
            f"Warning: the run ends inside its warm-up of {warmup:,} steps, at a rate of "
            f"{cfg.optim.lr * steps / warmup:.2g}. Make it longer, or lower --optim.warmup-steps."
        )
    return replace(run, steps=steps, data_start=start)


# --- The run ---


def _settle(
    asked: Config,
    mesh: Mesh,
    out: Path,
    program: _Program,
    custom_loss: CustomLoss | None,
    to_train: bool,
) -> Run:
    """The run that is `asked` for, with nothing written yet. The quick checks come first."""
    notes = list[str]()
    _, record, done, origin = place = _place(asked, out, program, notes)
    frozen = custom_loss.frozen if custom_loss else False
    cfg, teacher = origins.with_teacher(asked, origin, frozen)
    cfg, book = _before_data(
        cfg, mesh, place, notes, in_files=not (program.rows or program.collator)
    )
    if custom_loss and cfg.model.vision_codes:
        raise UserError("a custom loss needs a model without vision codes.")
    if to_train:  # Before hours of tokenising. Only the data will say how long rows are.
        memory.refuse_the_hopeless(cfg, mesh, cfg.batch_size, length=4)
    benchmark_files = benchmarks.find(cfg)

    if program.rows:
        text = prepared.of_rows(cfg, program.rows, program.eval_rows, program.tokenizer)
        text, split = splits.open_own_rows(cfg, out, record, text, frozen)
    else:
        text, split = splits.open_data(
            cfg,
            out,
            record,
            teacher=frozen,
            collator=program.collator,
            answers=prepared.answer_fields(
                cfg, program.collator.answers if program.collator else ()
            ),
            only_evaluates=cfg.only_evaluates(done > 0),
        )
    trained = {h for subset in text.split.training for h in subset.pool.source.hashes.values()}
    for name, file in list(benchmark_files.items()):
        if cfg.data and cache.file_hash(cfg, file) in trained:
            notes.append(f"Warning: this run has trained on {file}, so it is not scored.")
            del benchmark_files[name]
    folders.refuse_other_content(out, record, text.fingerprints)
    cfg = _sized(cfg, None, _vocab_size(cfg, text))
    if custom_loss:
        custom_loss = _with_frozen_cfg(custom_loss, cfg, mesh, teacher, text)
    if to_train and not text.paired:
        memory.refuse_the_hopeless(cfg, mesh, cfg.batch_size or 0, cfg.seq_len)
    if to_train and convert.exported_type(cfg.model) == "plaintrain":
        notes.append(
            "transformers has no class that computes this model; only plaintrain reads it."
        )

    generation = families.generation_settings(cfg.model, text.tokenizer)
    generation = families.inheriting(generation, origin.generation if origin else {})
    train_rows, eval_rows = text.rows(cfg)
    is_adapted = cfg.model.lora_rank and not (record or cfg.branch or cfg.model.lora_tokens)
    said = _controls_said(text, train_rows) if is_adapted or text.turn_end is not None else []
    if text.turn_end in said:  # So that it stops where it has learned to.
        generation = families.inheriting({"eos_token_id": text.turn_end}, generation)
    if origin and is_adapted:
        cfg = _with_lora_tokens(cfg, origin, said, text.turn_end)
    if spelled := [text.tokenizer.backend.id_to_token(id) for id in cfg.model.lora_tokens]:
        notes.append(f"The head's rows of {' '.join(map(str, spelled))} learn too (--lora.tokens).")
    run = Run(
        cfg=cfg,
        recorded_cfg=cfg,
        custom_loss=custom_loss,
        mesh=mesh,
        out=out,
        id=record.id if record else uuid.uuid4().hex,
        steps=0,
        text=text,
        train_rows=train_rows,
        eval_rows=eval_rows,
        data_start=0,
        split=split,
        notes=notes + text.notes(cfg),
        generation=generation,
        codebook=book,
        origin=origin,
        teacher=teacher,
        benchmarks={
            name: benchmarks.read_questions(cfg, file, text.tokenizer)
            for name, file in benchmark_files.items()
        },
        only_evaluates=cfg.only_evaluates(done > 0),
        has_default_batch_size=asked.batch_size is None,
    )
    if record and cfg.show_batch is None:  # A plain run has neither of these fingerprints.
        plain = {"loss": "", "collator": ""}
        theirs = replace(record, fingerprints=plain | record.fingerprints)
        folders.refuse_other_content(out, theirs, plain | run.fingerprints)
    return _with_length(run, place)


def _with_layout(run: Run, cfg: Config) -> Run:
    """Give the run `cfg`, with the fastest memory layout that fits its devices."""
    if run.only_evaluates:  # There is no training batch, and no backward pass to lay out.
        return replace(run, cfg=cfg)
    frozen_cfg = run.custom_loss and run.custom_loss.frozen_cfg
    frozen_bytes = memory.weight_bytes(frozen_cfg, run.mesh) if frozen_cfg else 0
    return replace(run, cfg=memory.fitted(cfg, run.mesh, run.batch_shapes, frozen_bytes))


def _check_hosts_agree(run: Run) -> None:
    """JAX trusts hosts to hold the same values, and would train on silently if they did not."""
    ours = folders.settings(run.cfg, without=folders.PER_HOST) | run.fingerprints
    ours |= {"branch": run.origin and run.origin.step, "data": ours["data"] + run.split.name}
    first, *others = hosts.exchange(ours)
    for index, theirs in enumerate(others, 1):
        if flags := [folders.flag(name) for name in first if first[name] != theirs.get(name)]:
            raise UserError(
                f"hosts 0 and {index} differ in {', '.join(flags)}; "
                "give all hosts the same command and the same files."
            )


def _claim(run: Run, holding: ExitStack | None) -> str:
    """Lock the folder if `holding`, write what the run starts with, and return the run's id."""
    if holding:
        holding.enter_context(folders.held(run.out))
    record = Record(
        id=run.id,
        config=run.recorded_cfg,
        fingerprints=run.fingerprints,
        generation=run.generation,
        rows=run.train_rows.count,
        data_start=run.data_start,
        date=run.text.tokenizer.date,
        has_default_batch_size=run.has_default_batch_size,
        benchmarks=list(run.split.benchmarks),
    )
    id = folders.claim(run.out, record, is_locked=holding is not None)
    if not has_tokenizer(run.out / "tokenizer"):
        save_tokenizer(run.text.tokenizer, run.out / "tokenizer")
    splits.save(run.text.split, run.split, run.out)
    migrations.finish(run.out, record)
    if run.codebook and not (run.out / codebook.FILE).exists():
        codebook.save(run.codebook, run.out)
    return id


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


def _use_compilation_cache(run: Run, holding: ExitStack | None) -> None:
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


def open_run(
    cfg: Config,
    mesh: Mesh | None = None,
    *,
    holding: ExitStack | None = None,
    rows: Rows | None = None,
    eval_rows: Rows | None = None,
    tokenizer: Tokenizer | None = None,
    collator: Collator | None = None,
    custom_loss: CustomLoss | None = None,
    gradients: Callable | None = None,
) -> Run:
    """Join the hosts, and start the run that `cfg` describes or find it again.

    With `holding`, the run's folder is locked until that stack closes. `rows` and `eval_rows` stand
    in for --data and --eval-data. `gradients` is the function to check if the code is edited.
    """
    if cfg.plan is not None or cfg.check:
        flag = "--check" if cfg.check else "--plan"
        raise UserError(f"{flag} knows no program's own rows or loss; give it to train.py.")
    if collator and rows:
        raise UserError("a collator makes rows of --data; give either it or rows of your own.")
    if tokenizer and not rows:
        raise UserError("a loaded tokenizer goes with rows of your own; for --data, name one.")
    if cfg.steps is None and cfg.epochs is None and cfg.tokens is None:
        raise UserError("the run has no length; give --steps, --epochs or --tokens.")
    hosts.connect(cfg.hosts)
    if len(set(hosts.exchange(edits.hash_of_files()))) > 1:
        raise UserError("the hosts have different code; copy your edits to every host.")
    mesh = mesh or utils.make_mesh(**vars(cfg.mesh))
    with hosts.failing_together(slow=True):
        asked = prepared.named_after(cfg, rows, eval_rows) if rows or eval_rows else cfg
        out = migrations.find_folder(asked, custom_loss, collator)
    if cfg.show_batch is None:  # These come before hours of tokenizing.
        refuse_cpu_fallback(cfg, mesh)
        folders.check_usable(out)
    with hosts.failing_together(slow=True):
        program = _Program(rows, eval_rows, tokenizer, collator)
        to_train = holding is not None and cfg.show_batch is None
        run = _settle(asked, mesh, out, program, custom_loss, to_train)
        run = _with_layout(run, run.cfg)
    if cfg.show_batch is not None:
        return run
    if jax.process_count() > 1:
        _check_hosts_agree(run)
    if gradients and edit_checks.needs_dense_attention(run.cfg, mesh, gradients):
        run = _with_layout(run, edit_checks.with_dense_attention(run.recorded_cfg))
    with hosts.failing_together():
        id = _claim(run, holding) if hosts.is_first() else None
    _use_compilation_cache(run, holding)
    return replace(run, id=hosts.exchange(id)[0])
