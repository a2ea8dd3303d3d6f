"""From a config to a run: every open choice settled, and a folder that belongs to it alone."""

import io
import math
import tempfile
import uuid
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import checkpoint
import convert
import utils
from config import Config, ModelConfig, UserError
from data import Rows, train_batch
from model import Batch
from plaintrain.hf import configs, families
from plaintrain.inputs import codebook, corpora, own_rows, questions
from plaintrain.inputs.codebook import _Book
from plaintrain.nn import tensor_parallel
from plaintrain.perf import advice, memory
from plaintrain.runs import folders, lock, origins, splits
from plaintrain.runs.origins import Origin
from plaintrain.system import hosts, storage
from prepare import Prepared, find_data, tokenizer_size


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the loop needs. In `cfg`, the model's sizes are settled."""

    cfg: Config
    out: Path
    id: str  # the same after a resume
    steps: int
    batch_size: int
    data: splits.Data
    train_rows: Rows
    eval_rows: Rows
    init_folder: Path | None
    notes: list[str]  # choices that the user should hear about
    generation: dict[str, Any] = field(default_factory=dict)  # the result's generation_config.json
    codebook: _Book | None = None  # what the vision codes look like, if that is known
    origin: Origin | None = None
    benchmarks: dict[str, list[questions.Question]] = field(default_factory=dict)
    only_evaluates: bool = False  # the model of --init, so there is nothing to export
    data_start: int = (
        0  # the step at which the first epoch of these rows begins; a branch's may not be 0
    )

    @property
    def text(self) -> Prepared:
        return self.data.text

    @property
    def fingerprints(self) -> dict[str, str]:
        """For each setting that names content, a hash of that content."""
        return self.text.fingerprints | (self.origin.fingerprints if self.origin else {})

    @property
    def init_model(self) -> ModelConfig:
        """What `init_folder` has weights for. A text model lacks the run's vision tables."""
        model = self.cfg.model
        if self.init_folder and not convert.load_config(self.init_folder, model).vision_codes:
            return replace(model, vision_codes=0)
        return model

    @property
    def batch_shapes(self) -> Batch:
        """Those of a training batch, over all hosts."""
        row = train_batch(self.train_rows, 1, self.cfg.seed, 0)
        return jax.tree.map(lambda x: np.broadcast_to(x, (self.batch_size, *x.shape[1:])), row)

    def epoch(self, step: int) -> int:
        """The passes over the data that are whole after `step` updates."""
        return (step - self.data_start) * self.batch_size // self.train_rows.count

    def ends_epoch(self, step: int) -> bool:
        """Whether update `step` completes a pass over the data."""
        return self.epoch(step) > self.epoch(step - 1)

    @property
    def local(self) -> Path:
        """For files that a bucket cannot hold, because they grow: `out`, or a temporary folder."""
        if storage.in_bucket(self.out):
            return Path(tempfile.gettempdir()) / f"plaintrain-{self.id}"
        return self.out


# --- The open choices ---


def with_codebook(cfg: Config, origin: Origin | None, in_files: bool = True) -> tuple[Config, Any]:
    """`cfg` with the codes of the codebook that lies beside its data or its origin, if one does."""
    with redirect_stdout(io.StringIO()):  # What is left out is said when the data is read.
        files = [*chain(*find_data(cfg))] if in_files else []
    places = [origin.folder] if origin else []
    if (book := codebook.find(places + [file.parent for file in files])) is None:
        return cfg, None
    model = replace(cfg.model, vision_codes=len(book), frame_codes=book.grid**2)
    if origin and origin.model.vision_codes and model != cfg.model:
        raise UserError(
            f"the data's codebook has {len(book):,} codes, {model.frame_codes} a frame, and "
            f"{origin.flag} {cfg.model.vision_codes:,} and {cfg.model.frame_codes}; "
            "give data in its codes."
        )
    return replace(cfg, model=model), book


def _batch_size(cfg: Config, mesh: Mesh, notes: list[str]) -> int:
    """It never depends on --accum, which must not change the result."""

    def rounded_up(rows: int, parts: int) -> int:
        return math.ceil(rows / parts) * parts

    rings = utils._row_groups(mesh)
    rows = cfg.batch_size or cfg.rows_per_accelerator * rings
    if cfg.batch_size is None and mesh.devices.flat[0].platform == "cpu":
        rows = rounded_up(cfg.rows_on_cpu, rings)
        notes.append(
            f"On a CPU, a batch is {rows} rows; a TPU chip or a GPU would take "
            f"{cfg.rows_per_accelerator}. --batch-size changes that."
        )
    parts, flag = cfg.micro_batches, "--accum" if cfg.accum > 1 else "--optim.accum"
    if rows % (rings * parts):
        kind = "devices" if rings == mesh.size else "rings (--mesh.seq)"
        kind = "groups of devices (--mesh.tensor)" if utils._tensor_size(mesh) > 1 else kind
        micro = f" x {parts} micro-batches ({flag})" if parts > 1 else ""
        raise UserError(
            f"a batch of {rows} rows does not divide over {rings} {kind}{micro}; "
            f"a run with --batch-size {rounded_up(rows, rings * parts)} would."
        )
    return rows


def targets_per_row(rows: Rows, seq_len: int) -> float:
    """The mean over rows from all over the data set, of about a million tokens in all."""
    if rows.mixed:
        weights, each = zip(*rows.mixed, strict=True)
        return float(
            np.average([targets_per_row(own, seq_len) for own in each], 0, np.array(weights, float))
        )
    sample = range(0, rows.count, math.ceil(rows.count * seq_len / 2**20))
    return float(np.mean([rows.build(n, np.random.default_rng(0)).weights.sum() for n in sample]))


def _data_start(cfg: Config, parent: Origin, text: Prepared, rows: Rows, batch_size: int) -> int:
    """A branch begins the epochs of other data anew, and goes on with those of the same."""
    assert parent.record and parent.step is not None
    record, theirs = parent.record, parent.record["config"]
    is_same = text.fingerprints["data"] == record["fingerprints"]["data"]
    if not is_same or list(cfg.data_weights) != theirs.get("data_weights", []):
        return parent.step
    epochs = (
        (parent.step - record["data_start"]) * theirs["batch_size"] / (record["rows"] or rows.count)
    )
    return parent.step - round(epochs * rows.count / batch_size)


def _steps(cfg: Config, rows: Rows, batch_size: int, data_start: int, notes: list[str]) -> int:
    steps = cfg.steps or 0
    if cfg.epochs:
        steps = max(data_start + math.ceil(cfg.epochs * rows.count / batch_size), 1)
    if cfg.tokens:
        steps = math.ceil(cfg.tokens / (batch_size * targets_per_row(rows, cfg.seq_len)))
    if steps >= 2**31:
        raise UserError(f"the run would have {steps:.3g} steps; lower --tokens or --epochs.")
    if 0 < steps < (warmup := cfg.optim.warmup_steps):
        notes.append(
            f"Warning: the run ends inside its warm-up of {warmup:,} steps, at a rate of "
            f"{cfg.optim.lr * steps / warmup:.2g}. Make it longer, or lower --optim.warmup-steps."
        )
    return steps


def _with_vocabulary(cfg: Config, text: Prepared) -> Config:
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
    return replace(cfg, model=replace(cfg.model, vocab_size=cfg.model.vocab_size or needed))


def _with_model(cfg: Config, mesh: Mesh, origin: Origin | None, notes: list[str]) -> Config:
    """`cfg` with the model of its `origin`, if that suits the other settings."""
    if origin:
        cfg = origins.applied(cfg, origin, notes)
    elif cfg.preset.startswith("florence2"):
        notes.append(
            f"{cfg.preset} is a recipe for fine-tuning, and without --init has random weights."
        )
    if utils.ring_size(mesh) > 1 and cfg.model.encoder_layers:
        raise UserError(
            "--mesh.seq splits the rows of a decoder, and this is an encoder-decoder; leave it out."
        )
    tensor_parallel.check(cfg.model, utils._tensor_size(mesh))
    if cfg.model.freeze_image_encoder and not cfg.model.image_size:
        raise UserError("--model.freeze-image-encoder needs a model that has one.")
    if cfg.pack and cfg.model.image_size:
        raise UserError("a row has only one picture, so this model takes no --pack; leave it out.")
    if cfg.seq_len > cfg.model.max_positions:
        fixed = cfg.init and cfg.model.positions == "learned"
        raise UserError(
            f"--seq-len {cfg.seq_len} is past the model's {cfg.model.max_positions} positions; "
            + ("lower it." if fixed else "lower it, or raise --model.max-positions.")
        )
    return cfg


def without_data(cfg: Config, mesh: Mesh) -> tuple[Config, int]:
    """A fresh run's settled config and batch size, without reading data or weights."""
    origin = origins.of_init(cfg, weights=False) if cfg.init and not cfg.branch else None
    cfg = _with_model(cfg, mesh, origin, [])
    vocab_size = cfg.model.vocab_size or tokenizer_size(cfg)
    return replace(cfg, model=replace(cfg.model, vocab_size=vocab_size)), _batch_size(cfg, mesh, [])


def _settle(
    cfg: Config, mesh: Mesh, rows: Rows | None, held_out: Rows | None, to_train: bool
) -> Run:
    """The run that `cfg` describes, with nothing written yet. The quick checks come first."""
    if cfg.steps is None and cfg.epochs is None and cfg.tokens is None:
        raise UserError("the run has no length; give --steps, --epochs or --tokens.")
    if rows or held_out:
        cfg = own_rows.named(cfg, rows, held_out)
    out, notes, book = folders.find(cfg), list[str](), None
    if to_train:
        folders.refuse_an_unfit_path(out)
    record = folders.read_record(out)
    origin = origins.find(cfg, out, record, notes)
    if cfg.model.lora_rank and not (origin or record):
        raise UserError("--lora.rank adapts a trained model, and there is none; give it as --init.")
    earlier = record or (origin.record if origin else None)
    cfg = corpora.with_default(cfg, mesh.devices.flat[0].platform, earlier)
    cfg = _with_model(cfg, mesh, origin, notes)
    if cfg.model.vision_codes:
        cfg, book = with_codebook(cfg, origin, in_files=not rows)
    if record:
        # Weights that are known by their content may move.
        moved = {"init": cfg.init} if cfg.init and "init" in record["fingerprints"] else {}
        cfg = folders.as_recorded(cfg, out, record["config"] | moved)
        folders.protect_result(out)
    batch_size = _batch_size(cfg, mesh, notes)
    if to_train:  # Before hours of tokenising. Only the data will say how long rows are.
        advice.refuse_the_hopeless(cfg, mesh, batch_size, length=4)

    if families.model_type(cfg.model) == "plaintrain":
        notes.append("transformers has no class for this architecture; only plaintrain reads it.")

    benchmarks, done = questions.find(cfg), max(checkpoint._steps(out / "checkpoints"), default=0)
    if record and origin:
        folders.refuse_other_content(out, record, origin.fingerprints)
    if rows:
        found = splits.Data(own_rows.prepare(cfg, rows, held_out))
    else:
        found = splits.open_data(cfg, out, record, origin, has_begun=done > 0)
    text = found.text
    if record:
        folders.refuse_other_content(out, record, text.fingerprints)
    cfg = _with_vocabulary(cfg, text)
    notes += text.kind.notes(cfg, text.train, text.held_out) if text.train else []
    if to_train and not text.paired:
        advice.refuse_the_hopeless(cfg, mesh, batch_size, cfg.seq_len)
    generation = configs.write_configs(cfg.model, text.tokenizer)["generation_config.json"]
    generation = configs.inheriting(generation, origin.generation if origin else {})
    if text.turn_end is not None:  # So that it stops where it has learned to.
        generation = configs.inheriting({"eos_token_id": text.turn_end}, generation)

    (train_rows, eval_rows), data_start = text.rows(cfg), record["data_start"] if record else 0
    is_new_branch = origin and origin.step is not None
    if origin and is_new_branch and not record:
        data_start = _data_start(cfg, origin, text, train_rows, batch_size)
    steps = _steps(cfg, train_rows, batch_size, data_start, notes)
    is_old = record and record["format"] == 1
    if is_old and steps and not cfg.steps and (found.is_mended or 0 in cfg.data_weights):
        steps = max(steps, done)  # Its epochs were longer.
    if origin and origin.step and 0 < steps <= origin.step:
        raise UserError(
            f"--branch {cfg.branch} starts at step {origin.step:,}, and the run would end at "
            f"{steps:,}, counted from 0. Give it more --steps, --epochs or --tokens."
        )
    return Run(
        cfg=cfg,
        out=out,
        id=record["id"] if record else uuid.uuid4().hex,
        steps=steps,
        batch_size=batch_size,
        data=found,
        data_start=data_start,
        train_rows=train_rows,
        eval_rows=eval_rows,
        init_folder=origin.weights if origin else None,
        notes=notes,
        generation=generation,
        benchmarks={k: questions.read(cfg, v, text.tokenizer) for k, v in benchmarks.items()},
        only_evaluates=cfg.only_evaluates(done > 0),
        origin=origin,
        codebook=book,
    )


# --- Opening a run, on all hosts ---


def _check_hosts_agree(run: Run, mesh: Mesh) -> None:
    """JAX trusts hosts to hold the same values, and would train on silently if they did not."""
    cfg = memory.fitted(run.cfg, mesh, run.batch_shapes)
    ours = folders.settings(asdict(cfg), without=folders.PER_HOST) | run.fingerprints
    ours["branch"] = run.origin and run.origin.step
    ours["data"] += run.data.name
    first, *others = hosts.exchange(ours)
    for index, theirs in enumerate(others, 1):
        if flags := [folders.flag(name) for name in first if first[name] != theirs.get(name)]:
            raise UserError(
                f"hosts 0 and {index} differ in {', '.join(flags)}; "
                "give all hosts the same command and the same files."
            )


def _check_folder_is_shared(run: Run) -> None:
    if not storage.in_bucket(run.out):
        # Making and listing the folder gets a network file system to look again.
        run.out.mkdir(parents=True, exist_ok=True)
        record = folders.read_record(run.out) if any(run.out.iterdir()) else None
        if not record or record["id"] != run.id:
            raise UserError(
                f"{run.out} is not the folder that host 0 sees. All hosts write checkpoints, "
                "so give an --out on a shared disk or in a gs:// bucket."
            )


def open_run(
    cfg: Config,
    mesh: Mesh,
    *,
    holding: ExitStack | None = None,
    rows: Rows | None = None,
    eval_rows: Rows | None = None,
) -> Run:
    """Start the run that `cfg` describes, or find it again. All hosts call this together.

    With `holding`, the run's folder is locked until that stack closes. `rows` and `eval_rows` stand
    in for --data and --eval-data.
    """
    if cfg.hosts.count not in (None, jax.process_count()):
        raise UserError(
            f"--hosts.count is {cfg.hosts.count}, and JAX sees {jax.process_count()}. "
            "A program must call hosts.connect before it uses JAX."
        )
    with hosts.failing_together(slow=True):
        run = _settle(cfg, mesh, rows, eval_rows, to_train=holding is not None)
    if jax.process_count() > 1:
        _check_hosts_agree(run, mesh)
    run = replace(run, id=hosts.exchange(run.id)[0])
    with hosts.failing_together():
        if hosts.is_first():
            if holding:
                holding.enter_context(lock.held(run.out))
            cfg = replace(run.cfg, batch_size=run.batch_size)
            record: Any = {"id": run.id, "config": asdict(cfg), "fingerprints": run.fingerprints}
            record |= {"generation": run.generation, "rows": run.train_rows.count}
            folders.claim(run.out, record | {"data_start": run.data_start}, run.text.tokenizer)
            splits.save(run.data, run.out, folders.read_record(run.out), run.local)
            if run.codebook and not (run.out / codebook.FILE).exists():
                codebook.save(run.codebook, run.out)
    with hosts.failing_together():
        _check_folder_is_shared(run)
    return run
