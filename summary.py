"""What a run says before its first step."""

from config import Config
from examples import Examples
from model import count_params
from run import Run
from store import Corpus


def _table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<10}{line}" for name, line in lines.items())


def _describe_model(cfg: Config) -> str:
    model = cfg.model
    layers = f"{model.encoder_layers}+{model.decoder_layers}".removeprefix("0+")
    parts = [f"{count_params(model):,} parameters", f"{layers} layers of width {model.width}"]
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
    return ", ".join(parts + ([f"from {cfg.init}"] if cfg.init else []))


def _describe_corpus(corpus: Corpus | Examples, rows: int) -> str:
    if isinstance(corpus, Examples):
        sources, targets = corpus.lengths.sum(0)
        kind = "captioned pictures" if corpus.pictures else f"pairs, {sources:,} source tokens"
        return f"{len(corpus):,} {kind}, {targets:,} target tokens"
    few = {None: "ids from .bin", 0: "the end of the only document", 1: "1 document"}
    documents = few.get(corpus.documents) or f"{corpus.documents:,} documents"
    return f"{documents}, {len(corpus):,} tokens, {rows:,} rows"


def _describe_batch(cfg: Config, rows: int, most: str = "") -> str:
    micro = f" in {cfg.micro_batches} micro-batches" if cfg.micro_batches > 1 else ""
    return f"{rows} rows x {most}{cfg.seq_len} tokens{micro}"


def of_plan(cfg: Config, devices: str, rows: int) -> str:
    """The part that needs no data."""
    step = f"{_describe_batch(cfg, rows)}, {cfg.optim.name}"
    return _table({"devices": devices, "model": _describe_model(cfg), "a step": step})


def of_run(run: Run, devices: str, start: int) -> str:
    """What is about to happen after `start` updates, and each choice that was made for the user."""
    cfg, epochs = run.cfg, run.steps * run.batch_size / run.train_rows.count
    most = "up to " if isinstance(run.text.train, Examples) else ""
    lines = {
        "devices": devices,
        "model": _describe_model(cfg),
        "data": _describe_corpus(run.text.train, run.train_rows.count),
        "held out": _describe_corpus(run.text.held_out, run.eval_rows.count),
        "steps": f"{run.steps:,} of {_describe_batch(cfg, run.batch_size, most)} "
        f"({epochs:.1f} epochs), {cfg.optim.name} at {cfg.optim.lr:g}",
        "output": str(run.out),
    }
    notes = list(run.notes)
    if run.local != run.out:
        notes.append(f"wandb, jax-smi and --profile keep their files in {run.local}.")
    if not cfg.data and cfg.model.image_size:
        notes.append(
            "No --data was given, so this trains on drawn shapes.\nFor real data, pass --data "
            "FOLDER, where each picture has its caption in a .txt of the same name."
        )
    elif not cfg.data and cfg.model.vision_codes:
        notes.append(
            "No --data was given, so this trains on drawn clips of moving shapes.\nFor real data, "
            "run prepare.py on pictures or folders of frames, and pass its --out as --data."
        )
    elif not cfg.data:
        notes.append(
            "No --data was given, so this trains on a small sample: Python's own language "
            "reference.\nFor real data, pass --data FILE_OR_FOLDER or --data wikipedia."
        )
    if start:
        notes.append(f"Resuming from the checkpoint of step {start:,}.")
    return "\n".join([_table(lines), *notes])
