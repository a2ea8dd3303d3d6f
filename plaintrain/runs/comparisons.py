"""Compare the fast paths with the plain model: float32, XLA's attention and one device.

Every comparison uses random weights and random tokens, so it needs no data. All hosts call each
function together.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

import data
import model
import utils
from model import Batch, Source
from plaintrain import search, trees
from plaintrain.nn import lora
from plaintrain.settings import Config, ModelConfig, ModelFree
from plaintrain.trees import Params, ParamSpec

# B batch, T sequence length, V vocabulary

# The largest relative error that rounding can explain. docs/measurements.md has the errors seen.
TOLERANCES = {"fp32": 1e-3, "tf32": 0.02, "fp16": 0.02, "bf16": 0.08}
_DISTINCT_SEQUENCES = 3  # A batch repeats these, so one device can afford to compute them all.
_MAX_DENSE_SCORES = 2**28  # With more attention scores per sequence, the plain model uses tiles.
_EOS = 0
_SHORT_LENGTH = 24  # tokens in a sequence whose logits are compared


class Comparison(NamedTuple):
    """The largest relative error of a comparison, and where it was found."""

    error: float
    tolerance: float
    where: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # A NaN fails.


# --- Random weights and batches ---


def random_params(cfg: ModelConfig) -> Params:
    """Return weights, in numpy, under which every parameter affects the loss.

    The real initialization would hide mistakes: it starts biases and LoRA's B at zero, and it makes
    attention almost uniform.
    """
    rng = np.random.default_rng(0)

    def draw(spec: ParamSpec) -> np.ndarray:
        noise = np.asarray(rng.standard_normal(spec.shape, np.float32))
        if spec.role == "matrix":
            return (noise * spec.shape[-2] ** -0.5).astype(spec.dtype)
        if spec.role == "embedding":
            return (noise * spec.shape[-1] ** -0.5).astype(spec.dtype)
        mean = 1 if spec.role == "scale" else 0
        return np.asarray(0.1 * noise + mean, spec.dtype)

    params = jax.tree.map(draw, model.param_table(cfg))
    for path, weight in trees.by_path(params).items():
        if path.endswith((".out.weight", ".down.weight")):  # Rounding must not grow with depth.
            weight *= min(2 / cfg.decoder_layers, 1) ** 0.5
        if path.endswith("lora_b"):  # An adapter is a small change, whatever its alpha.
            weight *= 0.3 / lora.scale(cfg)
        if path.endswith("channel.attention.qkv.weight"):
            weight *= 0.1  # Its scores are sums over all pixels, and would saturate the softmax.
    if cfg.experts:
        _make_routing_decisive(cfg, params, rng)
    return params


def _make_routing_decisive(cfg: ModelConfig, params: Params, rng: np.random.Generator) -> None:
    """Edit `params` so that rounding cannot send a token to another expert.

    The first E features of each embedding rank the experts, with wide gaps. No layer writes to
    those features, and the routers read nothing else.
    """
    E = min(cfg.experts, cfg.width)
    table = trees.by_path(model.param_table(cfg))
    for path, weight in trees.by_path(params).items():
        if table[path].axes.endswith("D"):
            weight[..., :E] = 1 if table[path].role == "scale" else 0
        if path.endswith("embed"):
            ranks = rng.random((len(weight), E)).argsort()
            weight[:, :E] = (2 * ranks / E - 1) * cfg.width**-0.5
        if path.endswith("router.weight"):
            weight[:] = np.eye(cfg.width, cfg.experts)


def _random_sequence(cfg: ModelConfig, length: int, number: int) -> Batch:
    """Return a sequence of up to three packed documents. Its padding grows with `number`."""
    rng = np.random.default_rng(number)
    vocab_size = cfg.vocab_size + cfg.vision_codes
    documents = 1 if cfg.image_size else 3  # A sequence with an image is never packed.

    def packed(length: int) -> Source:
        used = max(length - number * length // 16, documents)
        cuts = np.sort(rng.choice(np.arange(1, used), documents - 1, replace=False))
        parts = np.split(rng.integers(vocab_size, size=used), cuts)
        return data.pack([part.tolist() for part in parts], length, pad=0)

    source = None
    if cfg.encoder_layers:
        source = packed(min(cfg.image_tokens + length, cfg.max_positions))
    if source and cfg.image_size:
        pixels = rng.integers(256, size=(cfg.image_size, cfg.image_size, 3), dtype=np.uint8)
        source = replace(source, pixels=pixels)
    inputs = packed(length)
    return Batch(
        tokens=inputs.tokens,
        targets=rng.integers(vocab_size, size=length, dtype=np.int32),
        weights=(inputs.segments > 0).astype(np.float32),
        positions=inputs.positions,
        segments=inputs.segments,
        source=source,
    )


def _sequence_numbers(batch_size: int) -> list[int]:
    """Return which random sequence is at each index of a batch. Devices get different mixes."""
    numbers = np.arange(batch_size) % _DISTINCT_SEQUENCES
    return np.random.default_rng(0).permutation(numbers).tolist()


def _random_sequences(cfg: Config, indexes: Iterable[int]) -> Batch:
    """Return the sequences at these `indexes` of the random batch."""
    numbers = _sequence_numbers(cfg.batch_size or 0)
    sequences = {n: _random_sequence(cfg.model, cfg.seq_len, n) for n in set(numbers)}
    return data.stack_rows([sequences[numbers[index]] for index in indexes])


def random_batch(cfg: Config, mesh: Mesh) -> Batch:
    """Return a batch of the real shape, on the devices."""
    host_batch = _random_sequences(cfg, utils.host_indexes(mesh, cfg.batch_size or 0))
    return jax.make_array_from_process_local_data(utils.batch_sharding(mesh), host_batch)


def sharded(params: Params, cfg: ModelConfig, mesh: Mesh) -> Params:
    """Put numpy weights on the mesh, sharded as in training."""

    def shard(x: np.ndarray, sharding: Any) -> Array:
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(shard, params, utils.shardings(params, cfg, mesh))


# --- The plain model ---


@contextmanager
def _on_one_device(params: Params) -> Iterator[None]:
    """Compute in full float32 on one device, or on the host if the gradient would not fit there."""
    device = jax.local_devices()[0]
    capacity = (device.memory_stats() or {}).get("bytes_limit", np.inf)
    if 3 * sum(x.nbytes for x in jax.tree.leaves(params)) > capacity:
        device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        yield


def plain_logits(params: Params, cfg: ModelConfig, batch: Batch) -> np.ndarray:
    """Return the plain model's logits for `batch`."""
    with _on_one_device(params):
        return np.asarray(jax.jit(partial(model.logits, cfg=cfg))(params, batch=batch))


def _plain_gradients(params: Params, cfg: Config, at_once: bool) -> Params:
    """Return the gradient of the mean loss of `random_batch`.

    Unless the batch is computed `at_once`, each distinct sequence is computed only one time.
    """
    longest_dense = math.isqrt(_MAX_DENSE_SCORES // cfg.model.heads)
    plain = replace(cfg.model, **vars(ModelFree(attention_block=longest_dense, remat="full")))
    weights = trees.trainable(model.param_table(plain), params)
    batch_size = cfg.batch_size or 0
    whole = _random_sequences(cfg, range(batch_size))
    counts = model.count_targets(plain, whole)

    @jax.jit
    @jax.grad
    def gradient(weights: Params, params: Params, batch: Batch, repeats: int) -> Array:
        merged = trees.merged(params, weights)
        keys = jax.random.split(jax.random.key(0), batch_size) if at_once else None
        total, _ = model.objective(merged, plain, batch, model.Compute(), keys, counts)
        return repeats * total / counts["tokens"]

    parts = [(whole, 1)]
    if not at_once:
        numbers = _sequence_numbers(batch_size)
        parts = [
            (_random_sequences(cfg, [numbers.index(n)]), numbers.count(n)) for n in set(numbers)
        ]
    total = jax.tree.map(np.zeros_like, weights)
    for batch, repeats in parts:
        with _on_one_device(params):
            grads = jax.device_get(gradient(weights, params, batch, repeats))
        total = jax.tree.map(np.add, total, grads)
    return total


def _norm(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).sum(dtype=np.float64)))


def logits_error(actual_BTV: np.ndarray, expected_BTV: np.ndarray) -> float:
    """Return the largest error at any position, relative to the spread of the logits there."""
    errors_BT = np.sqrt(np.square(actual_BTV - expected_BTV).mean(-1))
    return float((errors_BT / expected_BTV.std(-1)).max())


def short_batch(cfg: ModelConfig) -> Batch:
    """Return a batch of one short random sequence."""
    return data.stack_rows([_random_sequence(cfg, min(_SHORT_LENGTH, cfg.max_positions), 0)])


# --- The comparisons ---


def compare_gradients(
    cfg: Config, mesh: Mesh, params: Params, gradients: Callable, *, at_once: bool = False
) -> Comparison:
    """Compare each parameter's gradient from train.py's `gradients` with the plain model's.

    The loss alone would show little: dropping the segment ids moves it by less than 1%.
    If the model is small, let the plain model compute the whole batch `at_once`, with dropout.
    """
    if not at_once:  # Dropout would differ between the copies of a sequence.
        cfg = replace(cfg, model=replace(cfg.model, dropout=0.0, drop_path=0.0))
    expected = trees.by_path(_plain_gradients(params, cfg, at_once))

    batch = random_batch(cfg, mesh)
    loss_scale = 1024.0 if utils.is_fp16(cfg, mesh) else 1.0
    fast = jax.jit(partial(gradients, cfg, mesh), compiler_options=utils.compiler_options(mesh))
    grads = fast(sharded(params, cfg.model, mesh), batch, jax.random.key(0), loss_scale)

    # Some true gradients are zero, such as that of the keys' bias, and only noise remains of them.
    min_norm = 0.1 * float(np.median([_norm(grad) for grad in expected.values()]))
    errors = {}
    for path, grad in trees.by_path(grads).items():
        difference = process_allgather(grad, tiled=True) - expected[path]
        errors[path] = _norm(difference) / max(_norm(expected[path]), min_norm)
    worst = list(errors)[np.argmax(list(errors.values()))]  # argmax prefers a NaN.
    return Comparison(errors[worst], TOLERANCES[utils.precision(cfg, mesh)], worst)


def compare_packing(cfg: ModelConfig, params: Params) -> Comparison:
    """Change the first document of a sequence, and compare the logits of the others.

    This tests the plain model itself, which the other comparisons trust.
    """

    def changed(inputs: Any) -> Any:
        return replace(inputs, tokens=np.where(inputs.segments == 1, 0, inputs.tokens))

    batch = short_batch(cfg)
    other = replace(changed(batch), source=batch.source and changed(batch.source))
    later_BT = batch.segments > 1
    actual = plain_logits(params, cfg, other)[later_BT]
    expected = plain_logits(params, cfg, batch)[later_BT]
    return Comparison(logits_error(actual, expected), TOLERANCES["fp32"], "the logits")


def _cached_logits(params: Params, cfg: ModelConfig, batch: Batch, start: int) -> Array:
    """Return the logits from position `start - 1` on, a token at a time through the KV cache."""
    params = lora.with_trained_tokens(search.unstacked(params))
    tokens_BL = jnp.pad(batch.tokens, [(0, 0), (2, 0)], constant_values=-1)  # as prompts are padded
    step, cache = search.begin(params, cfg, tokens_BL, 2 + start, batch.source, "float32")

    def decode(cache: Any, index: Array) -> tuple[Any, Array]:
        logits_BV, cache = step(cache, tokens_BL[:, index], index)
        return cache, logits_BV

    _, logits_TBV = lax.scan(decode, cache, jnp.arange(2 + start - 1, tokens_BL.shape[1]))
    return logits_TBV.swapaxes(0, 1)


def _as_one_document(inputs: Any) -> Any:
    """Give a single sequence the positions and segment ids of one unpadded document."""
    positions = np.arange(inputs.tokens.shape[1])[None]
    return replace(inputs, positions=positions, segments=np.ones_like(positions))


def compare_kv_cache(
    cfg: ModelConfig, params: Params, generate: Callable | None = None
) -> Comparison:
    """Compare the logits of a sequence with and without the KV cache.

    With `generate(decoding, prompts, pixels=...)`, the sequence is that function's greedy output,
    and each of its tokens must also be the plain model's best.
    """
    batch = _as_one_document(short_batch(cfg))
    length = batch.tokens.shape[1]
    start = length // 3
    prompt = batch.tokens[0, :start].tolist()
    pixels = None
    if batch.source:  # The prompt is the encoder's input, and the decoder starts from an EOS.
        batch = replace(batch, source=_as_one_document(batch.source))
        prompt = batch.source.tokens[0, cfg.image_tokens :].tolist()
        pixels = batch.source.pixels
        batch.tokens[0, 0] = _EOS
        start = 1
    count = length - start
    if generate:
        decoding = search.Decoding(min_new_tokens=count, max_new_tokens=count, eos=(_EOS,))
        with jax.default_matmul_precision("highest"):
            batch.tokens[0, start:] = generate(decoding, [prompt], pixels=pixels)[0]

    with _on_one_device(params):
        cached_BTV = jax.jit(partial(_cached_logits, cfg=cfg, start=start))(params, batch=batch)
    plain_TV = plain_logits(params, cfg, batch)[0, start - 1 :, : cfg.vocab_size]
    error = logits_error(np.asarray(cached_BTV)[0], plain_TV)
    if generate:  # A chosen token may differ from the plain model's only if they almost tie.
        best_T = np.delete(plain_TV[:-1], _EOS, axis=1).max(-1)
        chosen_T = plain_TV[np.arange(count), batch.tokens[0, start:]]
        error = float(np.maximum(error, (best_T - chosen_T).max() / plain_TV.std()))
    return Comparison(error, TOLERANCES["fp32"], f"{count} generated tokens")
