"""Compute the scores beside the validation loss: perplexity, bits per byte and --benchmarks."""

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

# B batch, T sequence length, D hidden size, V vocabulary


@lru_cache(maxsize=1)
def _make_score_step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Array]:
    """Compile a step that returns two numbers for each sequence, (B, 2).

    They are the log-probability of its targets, and how many targets are not the model's argmax.
    """
    table = model.param_table(cfg.model)
    batch_spec = utils.batch_sharding(mesh).spec
    in_specs = utils.partitions(table, mesh), batch_spec
    compute = utils.compute(cfg, mesh)

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    def on_each_device(params: Params, batch: Batch) -> Array:
        def score_token(x_D: Array, target: Array, weight: Array) -> Array:
            logits_V = model.project(cfg.model, model.head(params), x_D)
            is_wrong = logits_V.argmax() != target
            return weight * jnp.array([jax.nn.log_softmax(logits_V)[target], is_wrong])

        batch = ring_attention.own_part(batch, compute.seq)
        params = lora.with_trained_tokens(
            parallel.gather_weights(table, params, compute, layer=False)
        )
        with utils.matmul_precision(cfg, mesh):
            x_BTD, _ = model.forward(params, cfg.model, batch, None, compute)
            flat = x_BTD.reshape(-1, cfg.model.width), batch.targets.ravel(), batch.weights.ravel()
            chunk = cfg.model.loss_chunk or 1024
            per_token = lax.map(lambda token: score_token(*token), flat, batch_size=chunk)
        return lax.psum(per_token.reshape(len(x_BTD), -1, 2).sum(1), "seq")

    return jax.jit(on_each_device, out_shardings=jax.NamedSharding(mesh, P()))


def _padded_length(length: int) -> int:
    """Round up to one of a few sequence lengths, because each length is compiled separately."""
    if length <= 128:
        return math.ceil(length / 32) * 32
    return 2 ** (length - 1).bit_length()


def grade(questions: list[Question], results: np.ndarray) -> list[tuple[bool, bool | None]]:
    """Return whether the model answers each question correctly, given `Scorer.likelihoods`.

    The second verdict divides each choice's log-probability by its number of characters. It is
    None for a question without choices.
    """
    bounds = pairwise(np.cumsum([0, *(len(question.characters) for question in questions)]))
    verdicts: list[tuple[bool, bool | None]] = []
    for (_, characters, answer, _), (start, end) in zip(questions, bounds, strict=True):
        log_probs, wrong_tokens = results[start:end].T
        if answer is None:
            verdicts.append((wrong_tokens[0] == 0, None))
        else:
            normalized = log_probs / characters
            verdicts.append((log_probs.argmax() == answer, normalized.argmax() == answer))
    return verdicts


def perplexities(cfg: Config, text: Prepared, metrics: dict[str, Any]) -> dict[str, float]:
    """Return the validation perplexity, and for a decoder on plain text also the bits per byte."""
    scores = {"perplexity": math.exp(min(metrics["loss"], 700))}  # math.exp overflows past 709.
    kinds = [subset.pool.source.kind for subset in text.split.validation]
    if kinds == [TEXT] and not (cfg.model.encoder_layers or cfg.data_weights or text.collator):
        corpus = text.held_out
        decode = text.tokenizer.backend.decode
        bounds = pairwise(sorted({0, *data.document_starts(corpus), len(corpus)}))
        size = sum(len(decode(corpus.read(*pair)[0].tolist()).encode()) for pair in bounds)
        scores["bits_per_byte"] = metrics["loss"] * metrics["tokens"] / math.log(2) / max(size, 1)
    return scores


@dataclass(frozen=True)
class Scorer:
    """Scores text with a model's weights. All hosts must call each method together."""

    cfg: Config
    mesh: Mesh
    tokenizer: Tokenizer
    params: Params
    gives_bos: bool = True  # An encoder-decoder was trained to begin each target with a BOS.

    def _sequence(self, requests: list[Any], length: int, index: int, _: Any) -> Batch:
        """Build the sequence of one request, in which only the continuation is a target."""
        context, continuation = requests[index]
        if not self.cfg.model.encoder_layers:
            ids = np.array(context + continuation)
            return packing.decoder_row([(ids, np.arange(len(ids)) >= len(context))], length)
        prefix = [self.tokenizer.bos] if self.gives_bos else []
        sequence = data.pack_pairs([context], [prefix + continuation], length, self.tokenizer)
        return replace(sequence, weights=sequence.weights * (sequence.positions >= len(prefix)))

    def likelihoods(self, requests: list[Any], stop: Callable[[], bool]) -> np.ndarray | None:
        """Score each (context, continuation) pair. Return None if `stop()` becomes true first.

        Each pair gets its continuation's log-probability, and the number of its tokens that greedy
        decoding would get wrong.
        """
        cfg = self.cfg
        by_length = defaultdict(list)
        for index, (context, continuation) in enumerate(requests):
            by_length[_padded_length(positions(cfg, context, continuation))].append(index)
        results = np.zeros((len(requests), 2))
        with console.progress_bar("scoring", len(requests), unit="sequence", leave=False) as bar:
            for length, indexes in sorted(by_length.items()):
                # Short sequences come in larger batches, up to the tokens of a micro-batch.
                size = (cfg.batch_size or 0) // cfg.micro_batches * max(cfg.seq_len // length, 1)
                build = partial(self._sequence, [requests[index] for index in indexes], length)
                rows = data.Rows(count=len(indexes), build=build)
                batches = data.eval_batches(rows, size, only=utils.host_indexes(self.mesh, size))
                for number, batch in enumerate(data.prefetch(batches, self.mesh)):
                    if stop():
                        return None
                    in_batch = indexes[number * size : (number + 1) * size]
                    scores = np.asarray(_make_score_step(cfg, self.mesh)(self.params, batch))
                    results[in_batch] = scores[: len(in_batch)]  # The last batch may be padded.
                    bar.update(len(in_batch))
        return results

    def accuracies(self, benchmarks: dict[str, list[Question]], stop: Callable) -> dict | None:
        """Return the benchmarks' accuracies by metric name, or None if `stop()` becomes true."""
        scores = {}
        for name, questions in benchmarks.items():
            requests = [pair for question in questions for pair in question.continuations]
            results = self.likelihoods(requests, stop)
            if results is None:
                return None
            plain, normalized = zip(*grade(questions, results), strict=True)
            scores[f"{name}_accuracy"] = float(np.mean(plain))
            if with_choices := [verdict for verdict in normalized if verdict is not None]:
                scores[f"{name}_accuracy_norm"] = float(np.mean(with_choices))
        return scores
