"""Open a run. `open_run` is a list of steps, and each step returns the `Run` with more filled in.

The quick checks come first, and nothing is written before the last step.
"""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from jax.sharding import Mesh

import checkpoint
import convert
import utils
from data import Rows
from plaintrain import edits
from plaintrain.hf import families, generation_config
from plaintrain.inputs import benchmarks, cache, codebook, dataset, default_corpora, prepared
from plaintrain.inputs.prepared import Collator
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer, save_tokenizer
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.runs import (
    devices,
    edit_checks,
    folders,
    identity,
    lora_tokens,
    migrations,
    origins,
    provenance,
    sizes,
    splits,
    teachers,
)
from plaintrain.runs.run import Run
from plaintrain.settings import Config, UserError
from plaintrain.system import hosts, memory


class Program(NamedTuple):
    """What a program brings in place of train.py's data and loss. docs/library.md explains each."""

    rows: Rows | None = None
    eval_rows: Rows | None = None
    tokenizer: Tokenizer | None = None
    collator: Collator | None = None
    custom_loss: CustomLoss | None = None


def open_run(
    cfg: Config,
    mesh: Mesh | None = None,
    *,
    holding: ExitStack | None = None,
    gradients: Callable | None = None,
    **parts: object,
) -> Run:
    """Join the hosts, and start the run that `cfg` describes or find it again.

    With `holding`, the run's folder is locked until that stack closes. `gradients` is the function
    to check if the code is edited, and `parts` are the fields of a `Program`.
    """
    program = Program(**parts)  # type: ignore[arg-type]
    _check_arguments(cfg, program)
    mesh = _join_hosts(cfg, mesh)
    run = _find_folder(cfg, mesh, program)
    with hosts.failing_together(slow=True):
        run = _resolve_model(run, program)
        run = _size_batch(run)
        if holding and cfg.show_batch is None:  # Only the data will tell how long sequences are.
            memory.check_lower_bound(run.cfg, mesh, run.batch_size, length=4)
        run = _prepare_data(run, program)
        if holding and cfg.show_batch is None and not run.text.paired:
            memory.check_lower_bound(run.cfg, mesh, run.batch_size, run.cfg.seq_len)
        run = _adapt_model_to_data(run)
        run = _count_steps(run)
        run = sizes.with_trained_length(run)
        run = _choose_memory_layout(run, run.cfg)
    if cfg.show_batch is not None:
        return run
    devices.check_hosts_agree(run)
    if gradients and edit_checks.needs_dense_attention(run.cfg, mesh, gradients):
        run = _choose_memory_layout(run, edit_checks.with_dense_attention(run.recorded_cfg))
    run = _claim_folder(run, holding)
    devices.use_compilation_cache(run, holding)
    return run


def _check_arguments(cfg: Config, program: Program) -> None:
    if cfg.plan is not None or cfg.check:
        flag = "--check" if cfg.check else "--plan"
        raise UserError(f"{flag} knows no program's own rows or loss; give it to train.py.")
    if program.collator and program.rows:
        raise UserError("a collator makes rows of --data; give either it or rows of your own.")
    if program.tokenizer and not program.rows:
        raise UserError("a loaded tokenizer goes with rows of your own; for --data, name one.")
    if cfg.steps is None and cfg.epochs is None and cfg.tokens is None:
        raise UserError("the run has no length; give --steps, --epochs or --tokens.")


def _join_hosts(cfg: Config, mesh: Mesh | None) -> Mesh:
    hosts.connect(cfg.hosts)
    if len(set(hosts.exchange(edits.hash_of_files()))) > 1:
        raise UserError("the hosts have different code; copy your edits to every host.")
    return mesh or utils.make_mesh(**vars(cfg.mesh))


def _find_folder(cfg: Config, mesh: Mesh, program: Program) -> Run:
    """Find the run's folder, check that it is usable, and read what an earlier launch recorded."""
    loss = program.custom_loss
    fingerprints = {}
    with hosts.failing_together(slow=True):
        if program.rows or program.eval_rows:
            cfg = prepared.named_after(cfg, program.rows, program.eval_rows)
        if loss:
            fingerprints = {"loss": loss.name, "frozen": ""}
            fingerprints["loss_code"] = provenance.hash_of_function(loss.function)
        out = migrations.find_folder(cfg, loss, program.collator, fingerprints.get("loss_code"))
    if cfg.show_batch is None:
        devices.refuse_cpu_fallback(cfg, mesh)
        folders.check_usable(out)
    with hosts.failing_together():
        record = folders.read_record(out)
        if cfg.show_batch is None and not folders.has_weights(out):
            record = (
                None  # There is nothing to resume, so an earlier launch's settings do not bind.
            )
            inputs = cfg.init, cfg.branch, cfg.tokenizer, loss and loss.frozen, *cfg.data
            folders.refuse_ambiguous_name(out, [*inputs, *cfg.eval_data])
        if record:
            record = migrations.upgraded(cfg, out, record, program.collator, bool(program.rows))
        saved_steps = checkpoint.saved_steps(out / "checkpoints")
    return Run(
        cfg=cfg,
        mesh=mesh,
        custom_loss=loss,
        out=out,
        id=record.id if record else uuid.uuid4().hex,
        record=record,
        latest_checkpoint=max(saved_steps, default=0),
        has_default_batch_size=cfg.batch_size is None,
        typed_init=cfg.init or "",
        fingerprints=fingerprints,
    )


def _resolve_model(run: Run, program: Program) -> Run:
    """Take the architecture and the tokenizer from --init, --branch or a teacher."""
    cfg = run.cfg
    is_resumed = run.latest_checkpoint > 0
    origin = origins.find(cfg, run.out, run.record, is_resumed, run.notes)
    if cfg.model.lora_rank and not (origin or run.record):
        raise UserError("--lora.rank adapts a trained model, and there is none; give it as --init.")
    if cfg.preset.startswith("florence2") and not origin:
        run.notes.append(f"{cfg.preset} is for fine-tuning, and without --init has random weights.")
    if origin and origin.init != cfg.init and not (cfg.branch or is_resumed):
        run.notes.append(f"{cfg.init} has no model yet, so --init is {origin.init}.")
    if origin and origin.digest:
        run = replace(run, fingerprints=run.fingerprints | {"init": origin.digest})
    if origin and origin.state_digest:
        run = replace(run, fingerprints=run.fingerprints | {"branch": origin.state_digest})
    run = teachers.find(replace(run, origin=origin))

    earlier = run.record or (origin.record if origin else None)
    platform = run.mesh.devices.flat[0].platform
    cfg = default_corpora.with_default(run.cfg, platform, earlier.config if earlier else None)
    cfg = migrations.as_begun(cfg, run.record, run.notes)
    if origin and not (run.record or program.tokenizer):
        origins.check_tokenizer(cfg, origin)
    if origin:
        cfg = origins.inherit(cfg, origin, run.notes)
    reads_files = not (program.rows or program.collator)
    sizes.check_model(cfg, run.mesh, reads_files)
    cfg, book = sizes.with_codebook(cfg, origin, reads_files)
    if run.custom_loss and cfg.model.vision_codes:
        raise UserError("a custom loss needs a model without vision codes.")
    return _match_record(replace(run, cfg=cfg, codebook=book))


def _match_record(run: Run) -> Run:
    """Take what a resumed run's config leaves open from its record. All else must agree."""
    if not run.record:
        return run
    recorded = run.record.config
    cfg = sizes.with_sizes(run.cfg, recorded.batch_size, recorded.model.vocab_size)
    if cfg.model.lora_rank and not cfg.model.lora_tokens:
        cfg = replace(cfg, model=replace(cfg.model, lora_tokens=recorded.model.lora_tokens))
    if cfg.init and "init" in run.record.fingerprints:  # The weights count, and not their name.
        recorded = replace(recorded, init=cfg.init)
    is_renamed = (
        cfg.branch and cfg.branch != recorded.branch and "branch" in run.record.fingerprints
    )
    if is_renamed and origins.of_parent(cfg).state_digest == run.record.fingerprints["branch"]:
        recorded = replace(recorded, branch=cfg.branch)
    folders.refuse_differences(run.out, identity.differences(cfg, recorded))
    if cfg.show_batch is None:  # A batch does not depend on the loss.
        folders.protect_result(run.out)
        record = replace(run.record, fingerprints={"loss": ""} | run.record.fingerprints)
        folders.refuse_other_content(run.out, record, {"loss": ""} | run.fingerprints)
    return replace(run, cfg=cfg)


def _size_batch(run: Run) -> Run:
    batch_size = sizes.batch_size(run.cfg, run.mesh, run.notes)
    return replace(run, cfg=sizes.with_sizes(run.cfg, batch_size))


def _prepare_data(run: Run, program: Program) -> Run:
    """Tokenize and split the data, size the vocabulary, and build the sequences."""
    cfg = run.cfg
    collator = program.collator
    frozen = run.custom_loss.frozen if run.custom_loss else False
    benchmark_files = benchmarks.find(cfg)
    if run.record:
        record = replace(run.record, fingerprints={"collator": ""} | run.record.fingerprints)
        folders.refuse_other_content(
            run.out, record, {"collator": collator.name if collator else ""}
        )
    if program.rows:
        text = prepared.of_rows(cfg, program.rows, program.eval_rows, program.tokenizer)
        text, split = splits.open_own_rows(cfg, run.out, run.record, text, frozen)
    else:
        text, split = splits.open_data(
            cfg,
            run.out,
            run.record,
            teacher=frozen,
            collator=collator,
            answers=prepared.answer_fields(cfg, collator.answers if collator else ()),
            only_evaluates=run.only_evaluates,
        )
    cfg = sizes.with_sizes(cfg, vocab_size=sizes.vocab_size(cfg, text))
    train_rows, eval_rows = text.rows(cfg)
    fingerprints = dict(text.fingerprints)
    if collator:
        fingerprints |= {"collator": collator.name, "rows": prepared.hash_of_rows(train_rows)}
    folders.refuse_other_content(run.out, run.record, fingerprints)

    questions = {}
    trained = {h for subset in text.split.training for h in subset.pool.source.hashes.values()}
    for name, file in benchmark_files.items():
        if cfg.data and cache.file_hash(cfg, file) in trained:
            run.notes.append(f"Warning: this run has trained on {file}, so it is not scored.")
        else:
            questions[name] = benchmarks.read_questions(cfg, file, text.tokenizer)
    run.notes.extend(text.notes(cfg))
    return replace(
        run,
        cfg=cfg,
        text=text,
        split=split,
        train_rows=train_rows,
        eval_rows=eval_rows,
        benchmarks=questions,
        fingerprints=fingerprints | run.fingerprints,
    )


def _adapt_model_to_data(run: Run) -> Run:
    """Resolve what depends on the tokens: where generation stops, LoRA's tokens and a teacher."""
    cfg = run.cfg
    tokenizer = run.text.tokenizer
    generation = families.generation_settings(cfg.model, tokenizer)
    generation = generation_config.inheriting(
        generation, run.origin.generation if run.origin else {}
    )
    turn_end = run.text.turn_end
    if turn_end is not None and turn_end in lora_tokens.special_targets(run):
        generation = generation_config.inheriting({"eos_token_id": turn_end}, generation)

    if cfg.model.lora_rank and not (run.record or cfg.branch or cfg.model.lora_tokens):
        cfg = replace(cfg, model=replace(cfg.model, lora_tokens=lora_tokens.untrained(run)))
    if tokens := " ".join(str(tokenizer.backend.id_to_token(id)) for id in cfg.model.lora_tokens):
        run.notes.append(f"The output head's rows for {tokens} are trained too (--lora.tokens).")
    if convert.exported_type(cfg.model) == "plaintrain":
        run.notes.append(
            "transformers has no class that computes this model; only plaintrain reads it."
        )
    loss = run.custom_loss and teachers.with_architecture(run, run.custom_loss)
    return replace(run, cfg=cfg, recorded_cfg=cfg, generation=generation, custom_loss=loss)


def _count_steps(run: Run) -> Run:
    run = replace(run, data_start=sizes.data_start(run))
    return replace(run, steps=sizes.steps(run))


def _choose_memory_layout(run: Run, cfg: Config) -> Run:
    """Give the run `cfg`, with the fastest rematerialization and unrolling that fit its devices."""
    if run.only_evaluates:  # There is no backward pass.
        return replace(run, cfg=cfg)
    frozen_cfg = run.custom_loss and run.custom_loss.frozen_cfg
    frozen_bytes = memory.weight_bytes(frozen_cfg, run.mesh) if frozen_cfg else 0
    return replace(run, cfg=memory.fitted(cfg, run.mesh, run.batch_shapes, frozen_bytes))


def _claim_folder(run: Run, holding: ExitStack | None) -> Run:
    """Lock the folder if `holding`, and write the run's record, tokenizer and split."""
    kept_every = {run.cfg.keep_every, *(run.record.kept_every if run.record else ())} - {0}
    record = folders.Record(
        id=run.id,
        config=run.recorded_cfg,
        fingerprints=run.fingerprints,
        generation=run.generation,
        base_config=run.origin.base_config if run.origin else {},
        rows=run.train_rows.count,
        data_start=run.data_start,
        first_step=run.first_step,
        date=run.text.tokenizer.date,
        has_default_batch_size=run.has_default_batch_size,
        benchmarks=list(run.split.benchmarks),
        kept_every=sorted(kept_every),
        typed_init=run.typed_init,
    )
    id = None
    with hosts.failing_together():
        if hosts.is_first():
            if holding:
                holding.enter_context(folders.locked(run.out))
            id = folders.claim(run.out, record, is_locked=holding is not None)
            if not has_tokenizer(run.out / "tokenizer"):
                save_tokenizer(run.text.tokenizer, run.out / "tokenizer")
            splits.save(run.text.split, run.split, run.out)
            migrations.finish(run.out, record)
            folders.update_record(run.out, kept_every=record.kept_every)
            if run.codebook and not (run.out / codebook.FILE).exists():
                codebook.save(run.codebook, run.out)
    return replace(run, id=hosts.exchange(id)[0], record=record)


def without_data(cfg: Config, mesh: Mesh) -> Config:
    """Resolve a new run's config without reading data or weights, for --plan and --check."""
    if cfg.init and not cfg.branch:
        cfg = origins.inherit(cfg, origins.of_init(cfg, weights=False), [])
    sizes.check_model(cfg, mesh)
    vocab_size = cfg.model.vocab_size or dataset.most_ids(cfg)
    return sizes.with_sizes(cfg, sizes.batch_size(cfg, mesh, []), vocab_size)
