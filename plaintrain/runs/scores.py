"""Scores beside the held-out loss: those of --benchmarks, and a finished model's perplexity."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh

import data
import model
import utils
from config import Config
from model import Batch, Params
from plaintrain.inputs import pairs, text
from plaintrain.inputs.questions import Question
from plaintrain.nn import long_rows
from plaintrain.runs.setup import Run

# B batch, T length, D model width, V vocabulary


@lru_cache(maxsize=1)
def _step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Array]:
    """For each row: the log-probability of its targets, and how many are not the best guess."""
    table, rows = model.param_table(cfg.model), utils.row_sharding(mesh).spec
    inputs, chunk = (utils._partitions(table, mesh), rows), cfg.model.loss_chunk or 1024

    @jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=rows, check_vma=False)
    def on_each_device(params: Params, batch: Batch) -> Array:
        def of_token(x_D: Array, target: Array, weight: Array) -> Array:
            logits_V = model._project(cfg.model, model._head(params), x_D)
            is_wrong = logits_V.argmax() != target
            return weight * jnp.array([jax.nn.log_softmax(logits_V)[target], is_wrong])

        with utils.computing(cfg, mesh) as how:
            if how.seq > 1:
                batch = long_rows.own_part(batch, how.seq)
            params = model._for_use(table, params, how, layer=False)
            x_BTD, _ = model._forward(params, cfg.model, batch, None, how)
            flat = x_BTD.reshape(-1, cfg.model.width), batch.targets.ravel(), batch.weights.ravel()
            each = lax.map(lambda token: of_token(*token), flat, batch_size=chunk)
        sums = each.reshape(len(x_BTD), -1, 2).sum(1)
        return lax.psum(sums, "seq") if how.seq > 1 else sums

    return jax.jit(on_each_device, out_shardings=jax.NamedSharding(mesh, P()))


def _length(needed: int) -> int:
    """One of a few, since each is compiled."""
    return -(-needed // 32) * 32 if needed <= 128 else 2 ** (needed - 1).bit_length()


def _rows(run: Run, requests: list[Any], length: int) -> data.Rows:
    words = run.text.tokenizer

    def build(index: int, _: Any) -> Batch:
        context, continuation = requests[index]
        if not run.cfg.model.encoder_layers:
            ids = np.array(context + continuation)
            return pairs._decoder_row(ids, np.arange(len(ids)) >= len(context), length)
        row = data.pack_pairs([context], [[words.bos, *continuation]], length, words)
        return replace(row, weights=row.weights * (row.positions > 0))  # The BOS is given.

    return data.Rows(count=len(requests), build=build)


def likelihoods(
    run: Run, mesh: Mesh, params: Params, requests: list[Any], stop: Callable[[], bool]
) -> np.ndarray | None:
    """`_step`'s two numbers for each context and continuation. None if `stop` cuts that short."""
    cfg, by_length, results = run.cfg, defaultdict(list), np.zeros((len(requests), 2))
    for number, (context, ending) in enumerate(requests):
        both = (
            max(len(context), len(ending) + 1)
            if cfg.model.encoder_layers
            else len(context + ending) - 1
        )
        by_length[_length(both)].append(number)
    with utils.progress_bar("scoring", len(requests), unit="row", leave=False) as bar:
        for length, numbers in sorted(by_length.items()):
            size = run.batch_size // cfg.micro_batches * max(cfg.seq_len // length, 1)
            rows = _rows(run, [requests[number] for number in numbers], length)
            batches = data.eval_batches(rows, size, only=data.host_rows(mesh, size))
            for start, batch in zip(
                range(0, rows.count, size), data.prefetch(batches, mesh), strict=True
            ):
                if stop():
                    return None
                own = numbers[start : start + size]
                results[own] = np.asarray(_step(cfg, mesh)(params, batch))[: len(own)]
                bar.update(len(own))
    return results


def marked(questions: list[Question], results: np.ndarray) -> list[tuple[bool, bool | None]]:
    """Whether each is answered rightly, and for choices also by their length."""
    bounds = pairwise(np.cumsum([0, *(len(question.characters) for question in questions)]))
    marks: list[tuple[bool, bool | None]] = []
    for (_, characters, answer), (start, end) in zip(questions, bounds, strict=True):
        sums, wrong = results[start:end].T
        if answer is None:
            marks.append((wrong[0] == 0, None))
        else:
            marks.append((sums.argmax() == answer, (sums / characters).argmax() == answer))
    return marks


def of_benchmarks(run: Run, mesh: Mesh, params: Params, stop: Callable[[], bool]) -> dict | None:
    """The accuracies, by name. All hosts call this together."""
    scores = {}
    for name, questions in run.benchmarks.items():
        requests = [pair for question in questions for pair in question.continuations]
        if (results := likelihoods(run, mesh, params, requests, stop)) is None:
            return None
        plain, by_length = zip(*marked(questions, results), strict=True)
        scores[f"{name}_accuracy"] = float(np.mean(plain))
        if of_choices := [mark for mark in by_length if mark is not None]:
            scores[f"{name}_accuracy_norm"] = float(np.mean(of_choices))
    return scores


def perplexities(run: Run, metrics: dict[str, Any]) -> dict[str, float]:
    """From the held-out loss; and on a decoder's plain text, the bits per byte."""
    found = {"perplexity": math.exp(min(metrics["loss"], 700))}
    if run.text.kind is text and not run.cfg.model.encoder_layers:
        corpus, decode = run.text.held_out, run.text.tokenizer.backend.decode
        bounds = pairwise(sorted({0, *data.document_starts(corpus), len(corpus)}))
        size = sum(len(decode(corpus.read(*pair)[0].tolist()).encode()) for pair in bounds)
        found["bits_per_byte"] = metrics["loss"] * metrics["tokens"] / math.log(2) / max(size, 1)
    return found
