"""Scores beside the held-out loss: --benchmarks, perplexity, and what a model generates."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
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
from model import Batch
from plaintrain.inputs import packing
from plaintrain.inputs.benchmarks import Question, positions
from plaintrain.inputs.prepared import Prepared
from plaintrain.inputs.records import TEXT
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.nn import lora, parallel, ring_attention
from plaintrain.settings import Config
from plaintrain.system import console
from plaintrain.trees import Params

# B batch, T length, D model width, V vocabulary


@lru_cache(maxsize=1)
def _step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Array]:
    """For each row: the log-probability of its targets, and how many are not the best guess."""
    table, rows = model.param_table(cfg.model), utils.row_sharding(mesh).spec
    inputs, compute = (utils.partitions(table, mesh), rows), utils.compute(cfg, mesh)

    @jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=rows, check_vma=False)
    def on_each_device(params: Params, batch: Batch) -> Array:
        def of_token(x_D: Array, target: Array, weight: Array) -> Array:
            logits_V = model.project(cfg.model, model.head(params), x_D)
            is_wrong = logits_V.argmax() != target
            return weight * jnp.array([jax.nn.log_softmax(logits_V)[target], is_wrong])

        batch = ring_attention.own_part(batch, compute.seq)
        params = lora.with_rows(parallel.for_use(table, params, compute, layer=False))
        with utils.matmul_precision(cfg, mesh):
            x_BTD, _ = model.forward(params, cfg.model, batch, None, compute)
            flat = x_BTD.reshape(-1, cfg.model.width), batch.targets.ravel(), batch.weights.ravel()
            chunk = cfg.model.loss_chunk or 1024
            each = lax.map(lambda one: of_token(*one), flat, batch_size=chunk)
        return lax.psum(each.reshape(len(x_BTD), -1, 2).sum(1), "seq")

    return jax.jit(on_each_device, out_shardings=jax.NamedSharding(mesh, P()))


def _length(needed: int) -> int:
    """One of a few, since each is compiled."""
    return -(-needed // 32) * 32 if needed <= 128 else 2 ** (needed - 1).bit_length()


def marked(questions: list[Question], results: np.ndarray) -> list[tuple[bool, bool | None]]:
    """Whether each is answered rightly, and for choices also by their length."""
    bounds = pairwise(np.cumsum([0, *(len(question.characters) for question in questions)]))
    marks: list[tuple[bool, bool | None]] = []
    for (_, characters, answer, _), (start, end) in zip(questions, bounds, strict=True):
        sums, wrong = results[start:end].T
        if answer is None:
            marks.append((wrong[0] == 0, None))
        else:
            marks.append((sums.argmax() == answer, (sums / characters).argmax() == answer))
    return marks


def perplexities(cfg: Config, text: Prepared, metrics: dict[str, Any]) -> dict[str, float]:
    """From the held-out loss; and on a decoder's plain text, the bits per byte."""
    found = {"perplexity": math.exp(min(metrics["loss"], 700))}
    kinds = [subset.pool.source.kind for subset in text.split.validation]
    if kinds == [TEXT] and not (cfg.model.encoder_layers or cfg.data_weights or text.collator):
        corpus, decode = text.held_out, text.tokenizer.backend.decode
        bounds = pairwise(sorted({0, *data.document_starts(corpus), len(corpus)}))
        size = sum(len(decode(corpus.read(*pair)[0].tolist()).encode()) for pair in bounds)
        found["bits_per_byte"] = metrics["loss"] * metrics["tokens"] / math.log(2) / max(size, 1)
    return found


@dataclass(frozen=True)
class Scorer:
    """A run's weights as they are now. All hosts call each method together."""

    cfg: Config
    mesh: Mesh
    words: Tokenizer
    params: Params
    gives_bos: bool = True  # An encoder-decoder was trained to begin each target with a BOS.

    def _row(self, requests: list[Any], length: int, index: int, _: Any) -> Batch:
        context, continuation = requests[index]
        if not self.cfg.model.encoder_layers:
            ids = np.array(context + continuation)
            return packing.decoder_row([(ids, np.arange(len(ids)) >= len(context))], length)
        given = [self.words.bos] if self.gives_bos else []
        row = data.pack_pairs([context], [given + continuation], length, self.words)
        return replace(row, weights=row.weights * (row.positions >= len(given)))

    def likelihoods(self, requests: list[Any], stop: Callable[[], bool]) -> np.ndarray | None:
        """`_step`'s numbers for each context and continuation. None if `stop` cuts that short."""
        cfg, by_length, results = self.cfg, defaultdict(list), np.zeros((len(requests), 2))
        for number, (context, ending) in enumerate(requests):
            by_length[_length(positions(cfg, context, ending))].append(number)
        with console.progress_bar("scoring", len(requests), unit="row", leave=False) as bar:
            for length, numbers in sorted(by_length.items()):
                size = (cfg.batch_size or 0) // cfg.micro_batches * max(cfg.seq_len // length, 1)
                build = partial(self._row, [requests[number] for number in numbers], length)
                rows = data.Rows(count=len(numbers), build=build)
                batches = data.eval_batches(rows, size, only=utils.host_rows(self.mesh, size))
                for n, batch in enumerate(data.prefetch(batches, self.mesh)):
                    if stop():
                        return None
                    some = numbers[n * size : (n + 1) * size]
                    found = np.asarray(_step(cfg, self.mesh)(self.params, batch))
                    results[some] = found[: len(some)]
                    bar.update(len(some))
        return results

    def accuracies(self, benchmarks: dict[str, list[Question]], stop: Callable) -> dict | None:
        """By name."""
        scores = {}
        for name, questions in benchmarks.items():
            requests = [pair for question in questions for pair in question.continuations]
            if (results := self.likelihoods(requests, stop)) is None:
                return None
            plain, by_length = zip(*marked(questions, results), strict=True)
            scores[f"{name}_accuracy"] = float(np.mean(plain))
            if of_choices := [mark for mark in by_length if mark is not None]:
                scores[f"{name}_accuracy_norm"] = float(np.mean(of_choices))
        return scores
