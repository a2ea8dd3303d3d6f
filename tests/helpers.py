"""Small models, texts and batches for the tests."""

import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import convert
import data
import forks
import model
import train
import utils
from config import PRESETS, Config, ModelConfig, UserError, parse_args
from plaintrain import trees
from plaintrain.inputs import readers, records, token_cache
from plaintrain.inputs.documents import DocumentMaker
from plaintrain.inputs.files import File
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.system.console import say_counts

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored"
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("plaintrain/**/*.py")]
# The environment of a script that computes much. A second thread would take another worker's core.
OPTIMISED = {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("level=0", "level=1"), "PJRT_NPROC": "1"}
BYTES = load_tokenizer("bytes")
MODEL = ModelConfig(
    vocab_size=BYTES.vocab_size,
    width=32,
    heads=4,
    mlp_width=48,
    encoder_layers=2,
    decoder_layers=3,
    max_positions=64,
    loss_chunk=50,
)
_SIZES = {"vocab_size": BYTES.vocab_size, "width": 32, "mlp_width": 48, "max_positions": 64}
FAMILIES = {
    "bart": MODEL,
    **{
        family: replace(PRESETS[f"{family}_tiny"].model, **_SIZES, loss_chunk=50)
        for family in ("gpt", "llama", "moe")
    },
}
LWM = replace(FAMILIES["llama"], vision_codes=30, frame_codes=4)
FLORENCE = replace(
    PRESETS["florence_tiny"].model,
    **_SIZES,
    image_size=16,
    image_widths=(8, 16),
    image_depths=(1, 2),
    image_window=3,
)
ONE_STAGE = replace(  # which compiles in half the time
    FLORENCE,
    **{
        name: value[:1]
        for name, value in vars(FLORENCE).items()
        if isinstance(value, tuple) and name.startswith("image_") and len(value) == 2
    },
)
ONE_STAGE = replace(ONE_STAGE, image_size=8, image_depths=(2,))
# A run that compiles and steps quickly, with dropout on. Later flags override these.
SMALL = """--preset bart_tiny --data data.jsonl --tokenizer bytes --seq-len 48 --batch-size 8
--model.width 16 --model.heads 2 --model.mlp-width 32 --model.encoder-layers 1
--model.decoder-layers 1 --model.max-positions 64 --model.dropout 0.1 --log-every 1
--no-jax-smi --predictions 0""".split()  # noqa: SIM905
SMALL_GPT = [*SMALL, "--preset", "gpt_tiny", "--model.encoder-layers", "0"]

_WORDS = "the a of river stone light moves over under small grey town near old field".split()  # noqa: SIM905


def prose(documents, sentences=(1, 4), seed=0):
    """Made-up documents, each with a number of sentences from the given range."""
    rng = np.random.default_rng(seed)

    def sentence():
        return " ".join(rng.choice(_WORDS, rng.integers(3, 9))).capitalize() + "."

    counts = rng.integers(*sentences, documents, endpoint=True)
    return [" ".join(sentence() for _ in range(count)) for count in counts]


def write_jsonl(path, documents, field="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({field: text}, ensure_ascii=False) + "\n" for text in documents)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def unpack(sample, folder="."):
    """Unpack an archive of files that a release wrote, and return the folder."""
    with tarfile.open(STORED / f"{sample}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Path(folder)


def stored_model():
    """Return the files of a small exported BART, by name."""
    with tarfile.open(STORED / "format-1.tar.xz") as archive:
        files = [member for member in archive if member.name.startswith("run/model/")]
        return {Path(member.name).name: archive.extractfile(member).read() for member in files}


def store_of(documents, tokenizer=BYTES):
    """Write a shard of plain text, with the flags of words and sentences."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    examples = [records.Example(records.TEXT, text, [text], 0) for text in documents]
    made = DocumentMaker(Config(), records.TEXT, tokenizer).documents(examples, Counter())
    token_cache.write(folder, (batch for batch, _ in made), tokenizer.vocab_size, Counter())
    return folder


def open_store(folder):
    return token_cache.open_shards([folder]).corpus


def read_examples(files, kind, **settings):
    parser = records.Parser(Config(**settings), kind)
    remarks = Counter()
    for file in files:
        file = file if isinstance(file, File) else File(file)
        found = readers.read(file, parser.reading(""), partial(parser.examples, remarks=remarks))
        yield from (example for _, examples in found for example in examples)
    say_counts(remarks)


def read_documents(files, field="text", **settings):
    return (each.value for each in read_examples(files, records.TEXT, text_field=field, **settings))


def corpus_of(documents, tokenizer=BYTES):
    return open_store(store_of(documents, tokenizer))


def texts_of(corpus, tokenizer=BYTES):
    tokens, marks = corpus.read(0, len(corpus))
    documents = np.split(tokens, np.flatnonzero(marks == data.DOCUMENT)[1:])
    return [tokenizer.backend.decode(document.tolist()) for document in documents]


def random_params(cfg=MODEL, seed=0):
    """Weights with no zeros and no ones, so that every bias and gain matters."""
    rng = np.random.default_rng(seed)

    def draw(spec):
        return ((spec.role == "scale") + rng.normal(0, 0.2, spec.shape)).astype(np.float32)

    return jax.tree.map(draw, model.param_table(cfg))


def random_document(rng, length):
    return [BYTES.bos, *rng.integers(5, BYTES.vocab_size, length - 2).tolist(), BYTES.eos]


def batch_of(rows, seq_len, tokenizer=BYTES):
    """A batch from rows that are each a list of (source, target) pairs."""
    built = [
        data.pack_pairs([s for s, _ in pairs], [t for _, t in pairs], seq_len, tokenizer)
        for pairs in rows
    ]
    return data.stack_rows(built)


def decoder_batch(rows, seq_len):
    """A batch from rows that are each a list of documents, laid out without data.py."""
    arrays = np.zeros((5, len(rows), seq_len), np.int32)
    for number, documents in enumerate(rows):
        places = [
            (token, target, 1, position, segment)
            for segment, document in enumerate(documents, 1)
            for position, (token, target) in enumerate(pairwise(document))
        ]
        arrays[:, number, : len(places)] = np.array(places).reshape(-1, 5).T
    tokens, targets, weights, positions, segments = arrays
    return model.Batch(
        tokens=tokens,
        targets=targets,
        weights=weights.astype(np.float32),
        positions=positions,
        segments=segments,
    )


def uneven_batch(cfg=MODEL):
    """Two rows for each of 8 devices. The first device has only padding, the last has none."""
    rng = np.random.default_rng(0)
    lengths = [0, 0, 3, 0, 4, 5, 3, 30, 9, 9, 20, 3, 25, 31, 32, 32]
    if not cfg.encoder_layers:
        rows = [[random_document(rng, n + 1)] if n else [] for n in lengths]
        if cfg.vision_codes:  # A few rows have them: none of the first device's, all of the last's.
            for row, codes in (7, 20), (10, 3), (14, 31), (15, 12):
                rows[row][0][1 : 1 + codes] = cfg.vocab_size + rng.integers(0, 32, codes)
        return decoder_batch(rows, 32)
    documents = [[random_document(rng, n)] if n else [] for n in lengths]
    if not cfg.image_size:
        return batch_of([[(d[::-1], d) for d in row] for row in documents], 32)
    picture = [BYTES.pad] * cfg.image_tokens
    batch = batch_of([[(picture + d[:9], d) for d in row] for row in documents], 32)
    pixels = rng.integers(0, 256, (16, cfg.image_size, cfg.image_size, 3), np.uint8)
    return replace(batch, source=replace(batch.source, pixels=pixels))


def published(name):
    """The folder of a model on the hub."""
    try:
        return convert.find_model(name)
    except UserError as error:
        if not isinstance(error.__cause__, HfHubHTTPError | LocalEntryNotFoundError):
            raise
        pytest.skip(f"the hub refused: {error}")


def loss_sums(params, cfg, batch, dtype="float32", **options):
    return model.objective(params, cfg, batch, model.Compute(dtype), **options)[1]


def summed_loss(cfg, head, *rows, of=model):
    """The objective and the right guesses, in chunks as a step takes them."""
    sums = of.sum_over_chunks(partial(of.loss_sums, cfg), cfg.loss_chunk or 1024, head, *rows)
    return sums["objective"], sums["accuracy"]


def count_params(cfg):
    return trees.size(model.param_table(cfg))


def state_shapes(cfg, mesh):
    return utils.shapes_of(lambda: train.init_state(cfg, mesh), cfg.model, mesh)


def mean_loss_and_grads(params, cfg, batch):
    def mean_loss(params):
        return loss_sums(params, cfg, batch)["objective"] / batch.weights.sum()

    return jax.jit(jax.value_and_grad(mean_loss))(params)


def loaded_whole(kind, folder):
    """A model of the transformers class `kind`, which found every weight and no other."""
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs.eval()


def norm(tree):
    return np.linalg.norm(np.concatenate(jax.tree.leaves(tree), None, dtype=float))


def untimed(rows):
    timed = "step_time", "tokens_per_s", "data_wait"
    return [{k: v for k, v in row.items() if k not in timed} for row in rows]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_trees_close(actual, expected, tolerance):
    def check(path, a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, err_msg=str(path))

    jax.tree.map_with_path(check, actual, expected)


def run_small(*flags):
    return train.train(parse_args([*SMALL, *map(str, flags)]))


def run_gpt(*flags):
    return train.train(parse_args([*SMALL_GPT, *map(str, flags)]))


def run_script(*flags, devices=8, command=(sys.executable, ROOT / "train.py"), **env):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | env
    if command[0] != sys.executable or not str(command[1]).endswith(".py"):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 600}
        return subprocess.run(list(map(str, [*command, *flags])), env=env, text=True, **options)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = forks.start([*command, *flags], env=env, stdout=out, stderr=errors)
        try:
            status = process.wait(600)
        finally:
            process.kill()
        out.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(flags, status, out.read(), errors.read())


def patched(code):
    """The command of a train.py that runs `code` first."""
    Path("patched.py").write_text(f"import os, sys, time, train\n{code}\ntrain.main()\n")
    return sys.executable, "patched.py"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def metrics_of(out, key="step"):
    lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def apply(diff, folder):
    for name, body in re.findall(r"^--- (.*)\n((?:(?!--- ).*\n)*)", diff, re.M):
        lines = [(line[:1], line[1:] + "\n") for line in body.splitlines()]
        old, new = ("".join(text for mark, text in lines if mark != other) for other in "+-")
        source = (folder / name).read_text()
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new))


def with_weights(run):
    """Make an opened run look trained: only a folder with weights holds later launches to it."""
    (run.out / "checkpoints" / "1").mkdir(parents=True)
    return run
