"""Resolve and check the sizes that a config leaves open: batch, vocabulary and steps."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

import utils
from data import Rows
from plaintrain.inputs import codebook, dataset, samples
from plaintrain.inputs.prepared import Prepared
from plaintrain.nn import parallel
from plaintrain.runs import migrations
from plaintrain.runs.origins import Origin
from plaintrain.runs.run import Run
from plaintrain.settings import Config, UserError
from plaintrain.system.console import silenced


def with_sizes(cfg: Config, batch_size: int | None = None, vocab_size: int = 0) -> Config:
    """Fill in these sizes where `cfg` leaves them open."""
    model = replace(cfg.model, vocab_size=cfg.model.vocab_size or vocab_size)
    return replace(cfg, model=model, batch_size=cfg.batch_size or batch_size)


# --- The batch ---


def batch_size(cfg: Config, mesh: Mesh, notes: list[str]) -> int:
    """Return the global batch size. It never depends on --accum, which must not change results."""
    groups = utils.batch_shards(mesh)
    size = cfg.batch_size or cfg.rows_per_accelerator * groups
    if cfg.batch_size is None and mesh.devices.flat[0].platform == "cpu":
        on_accelerators = size
        size = math.ceil(cfg.rows_on_cpu / groups) * groups
        if size not in (on_accelerators, cfg.rows_per_accelerator):
            notes.append(
                f"On a CPU, the batch size is {size}; a TPU chip or a GPU would take "
                f"{cfg.rows_per_accelerator}. --batch-size changes that."
            )
    if missing := -size % (groups * cfg.micro_batches):
        parts = f"{groups} devices"
        if utils.tensor_size(mesh) > 1:
            parts = f"{groups} groups of devices (--mesh.tensor)"
        elif groups < mesh.size:
            parts = f"{groups} rings (--mesh.seq)"
        if cfg.micro_batches > 1:
            flag = "--accum" if cfg.accum > 1 else "--optim.accum"
            parts += f" x {cfg.micro_batches} micro-batches ({flag})"
        raise UserError(
            f"a batch of {size} sequences does not divide over {parts}; "
            f"give --batch-size {size + missing}."
        )
    return size


# --- The model ---


def check_model(cfg: Config, mesh: Mesh, reads_files: bool = True) -> None:
    """Raise if the model does not suit the mesh or the other flags."""
    if utils.ring_size(mesh) > 1 and cfg.model.encoder_layers:
        raise UserError("--mesh.seq needs a decoder, and this is an encoder-decoder; leave it out.")
    parallel.check(cfg.model, utils.tensor_size(mesh))
    if cfg.model.freeze_image_encoder and not cfg.model.image_size:
        raise UserError("--model.freeze-image-encoder needs a model that has one.")
    if cfg.pack and cfg.model.image_size:
        raise UserError("a sequence has only one image, so this model takes no --pack.")
    if cfg.seq_len > cfg.model.max_positions and reads_files:  # Other rows are checked one by one.
        fix = "lower it, or raise --model.max-positions"
        if cfg.init and cfg.model.positions == "learned":
            fix = "lower it"
        raise UserError(
            f"--seq-len {cfg.seq_len} is past the model's {cfg.model.max_positions} positions; "
            f"{fix}."
        )


def with_codebook(
    cfg: Config, origin: Origin | None, reads_files: bool = True
) -> tuple[Config, Any]:
    """Find the codebook beside the data or the origin, and give the model its number of codes."""
    if not cfg.model.vision_codes:
        return cfg, None
    folders = [origin.folder] if origin else []
    if reads_files:
        with silenced():  # Files that are left out are reported when the data is read.
            files = dataset.listing(cfg, cfg.data, strict=False).train or samples.files(cfg)[0]
            files += dataset.listing(cfg, cfg.eval_data, to_validate=True).validation
        folders += [file.local.parent for file in files]
    book = codebook.find(folders)
    if book is None:
        return cfg, None
    model = replace(cfg.model, vision_codes=len(book), frame_codes=book.grid**2)
    if origin and origin.model.vision_codes and model != cfg.model:
        raise UserError(
            f"the data's codebook has {len(book):,} codes, {model.frame_codes} a frame, and "
            f"{origin.flag} {cfg.model.vision_codes:,} and {cfg.model.frame_codes}; "
            "give data in its codes."
        )
    return replace(cfg, model=model), book


def vocab_size(cfg: Config, text: Prepared) -> int:
    """Return the number of ids that need an embedding, or raise if the model has fewer."""
    tokenizer = text.tokenizer
    needed = tokenizer.vocab_size
    if cfg.init:  # An added token that the data lacks needs none, as bart-large-cnn's <mask>.
        unused = set(tokenizer.backend.get_added_tokens_decoder())
        unused -= {tokenizer.bos, tokenizer.eos, tokenizer.image}
        if not text.paired:
            unused.discard(tokenizer.mask)
        while needed - 1 in unused:
            needed -= 1
    # On a device, an id past the table gives no error, only a wrong embedding.
    if 0 < cfg.model.vocab_size < needed:
        fix = "choose another --init" if cfg.init else "raise --model.vocab-size"
        raise UserError(
            f"the tokenizer has {needed:,} ids, and the model only {cfg.model.vocab_size:,}; {fix}."
        )
    return needed


def with_trained_length(run: Run) -> Run:
    """Record in the tokenizer how long the model's training sequences are, and warn past that."""
    text = run.text
    inherited = run.origin.trained_length if run.origin else 0
    longest = text.longest(run.cfg, text.split.training)
    if run.steps and 0 < inherited < longest:
        run.notes.append(
            f"{run.cfg.branch or run.cfg.init} was trained on sequences of up to {inherited:,} "
            f"tokens, and this data has up to {longest:,}. The model has yet to learn the later "
            f"positions; --seq-len {inherited} avoids them."
        )
    trained = max(inherited, longest) if run.steps or run.latest_checkpoint else inherited
    scored = [text.longest(run.cfg, text.evaluated)]
    scored += [question.length for each in run.benchmarks.values() for question in each]
    if 0 < trained < max(scored):
        run.notes.append(
            f"Warning: the evaluation has sequences of {max(scored):,} tokens, and the model is "
            f"trained on at most {trained:,}. Expect a higher loss on those."
        )
    tokenizer = replace(text.tokenizer, max_length=max(inherited, longest))
    return replace(run, text=replace(text, tokenizer=tokenizer))


# --- The number of steps ---


def targets_per_row(rows: Rows, seq_len: int) -> float:
    """Return the mean number of targets in a sequence, from a sample of about a million tokens."""
    if rows.mixed:
        means = [targets_per_row(own, seq_len) for _, own in rows.mixed]
        return float(np.average(means, weights=[float(weight) for weight, _ in rows.mixed]))
    sample = range(0, rows.count, math.ceil(rows.count * seq_len / 2**20))
    return float(np.mean([rows.build(n, np.random.default_rng(0)).weights.sum() for n in sample]))


def data_start(run: Run) -> int:
    """Return the step from which epochs count. A branch on the same data continues its parent's."""
    if run.record:
        return run.record.data_start
    parent = run.origin.record if run.origin else None
    if not parent:
        return 0
    is_same = run.fingerprints["data"] == parent.fingerprints["data"]
    if not is_same or run.cfg.data_weights != parent.config.data_weights:
        return run.first_step
    count = run.train_rows.count
    sequences = (run.first_step - parent.data_start) * (parent.config.batch_size or 0)
    return run.first_step - round(sequences * count / (parent.rows or count) / run.batch_size)


def steps(run: Run) -> int:
    """Return the run's last step, from --steps, --epochs or --tokens."""
    cfg = run.cfg
    last = cfg.steps or 0
    if cfg.epochs:
        last = max(
            run.data_start + math.ceil(cfg.epochs * run.train_rows.count / run.batch_size), 1
        )
    if cfg.tokens:
        last = math.ceil(
            cfg.tokens / (run.batch_size * targets_per_row(run.train_rows, cfg.seq_len))
        )
    if last and not cfg.steps:
        last = max(last, migrations.least_steps(run.record, run.latest_checkpoint))
    if last >= 2**31:
        raise UserError(f"the run would have {last:.3g} steps; lower --tokens or --epochs.")
    if run.origin and 0 < last <= run.origin.step:
        raise UserError(
            f"--branch {cfg.branch} starts at step {run.origin.step:,}, and the run would end at "
            f"{last:,}, counted from 0. Give it more --steps, --epochs or --tokens."
        )
    warmup = cfg.optim.warmup_steps
    if 0 < last < warmup:
        run.notes.append(
            f"Warning: the run ends inside its warm-up of {warmup:,} steps, at a learning rate of "
            f"{cfg.optim.lr * last / warmup:.2g}. Make it longer, or lower --optim.warmup-steps."
        )
    return last
