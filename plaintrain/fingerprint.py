"""A fingerprint of what model.py computes, so that weights are never run by the wrong code.

It is a few logits of a narrow model with fixed random weights, at the real depth and head size. Any
edit that changes the model's function changes them, and a new comment or metric does not.

Checkpoints and exports store these numbers, so the probe must never change.
"""

import os
import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import model
from model import Batch, Source
from plaintrain import edits
from plaintrain.hf import reference
from plaintrain.nn import lora
from plaintrain.settings import Architecture, ModelConfig, ModelFree, UserError
from plaintrain.trees import Params, ParamSpec

# T length, V vocabulary

OVERRIDE = "PLAINTRAIN_NEW_ARCHITECTURE"
_LENGTH = 24
_LONG = 2048
_TOLERANCE = 2e-3  # The probe's logits have a standard deviation of about 10.


def narrow(cfg: ModelConfig, tensor: int = 1) -> ModelConfig:
    """Return a small model with the depth, the head size and the flags of `cfg`.

    `tensor` devices can split its heads and its MLP. It has no image encoder.
    """
    kv_heads = max(tensor, 2)
    is_grouped = cfg.kv_heads not in (0, cfg.heads)
    heads = 2 * kv_heads if is_grouped else kv_heads
    return replace(
        cfg,
        vocab_size=128,
        width=64 if cfg.head_width else heads * cfg.head_size,
        heads=heads,
        kv_heads=kv_heads if cfg.kv_heads else 0,
        mlp_width=32 * kv_heads,
        max_positions=1024,
        window=min(cfg.window, 5),
        experts=min(cfg.experts, 4),
        experts_per_token=min(cfg.experts_per_token, 2),
        vision_codes=min(cfg.vision_codes, 30),
        image_size=0,
        lora_tokens=(),
    )


def _architecture(cfg: ModelConfig) -> ModelConfig:
    return ModelConfig(**{field.name: getattr(cfg, field.name) for field in fields(Architecture)})


def _probe_params(cfg: ModelConfig) -> Params:
    """Return weights that give large activations, so that a clip or a soft cap takes effect.

    Each large matrix is followed by a small one, so rounding errors do not grow with the depth.
    """
    small = (2 * cfg.decoder_layers) ** -0.5 / 32
    scales = {"q": 32, "k": 1 / 16, "v": 32, "out": small, "up": 4, "gate": 4, "down": small}

    def draw(path: tuple, spec: ParamSpec) -> np.ndarray:
        names = [key.key for key in path]
        # Unlike default_rng, RandomState promises the same numbers in every version of numpy.
        noise = np.random.RandomState(zlib.crc32(".".join(names).encode())).normal(size=spec.shape)
        if spec.role == "matrix":
            matrix = names[-2] if len(names) > 1 else ""
            noise *= scales.get(matrix, 1) * spec.shape[-2] ** -0.5
        elif spec.role == "embedding":
            noise *= 10 * spec.shape[-1] ** -0.5
        else:
            noise = 0.1 * noise + (spec.role == "scale")
        return np.asarray(noise, np.float32)

    return jax.tree.map_with_path(draw, model.param_table(cfg))


def _probe_batch(cfg: ModelConfig, length: int, stride: int = 1) -> Batch:
    """Return one document, whose positions are `stride` apart."""
    tokens, targets, source = np.random.RandomState(0).randint(cfg.vocab_size, size=(3, 1, length))
    layout = {"positions": stride * np.arange(length)[None], "segments": np.ones_like(tokens)}
    return Batch(
        tokens=tokens,
        targets=targets,
        weights=np.ones(tokens.shape, np.float32),
        source=Source(tokens=source, **layout) if cfg.encoder_layers else None,
        **layout,
    )


def _summary(logits_TV: Any, loss: Any, batch: Batch) -> list[float]:
    """Return the targets' logits and the mean loss."""
    targets_T = batch.targets[0]
    return [*np.asarray(logits_TV)[np.arange(len(targets_T)), targets_T].tolist(), float(loss)]


def _by_this_code(params: Params, cfg: ModelConfig, batch: Batch) -> list[float]:
    cfg = replace(cfg, **vars(ModelFree(attention_block=_LONG)))

    @jax.jit
    def compute(params: Params) -> tuple:
        _, sums = model.objective(params, cfg, batch, model.Compute())
        return model.logits(params, cfg, batch)[0], sums["loss"] / batch.targets.size

    with jax.default_matmul_precision("highest"):
        logits_TV, loss = compute(params)
    if not logits_TV.is_fully_addressable:
        logits_TV, loss = process_allgather((logits_TV, loss), tiled=True)
    return _summary(logits_TV, loss, batch)


def _by_reference(params: Params, cfg: ModelConfig, batch: Batch, **options: Any) -> list[float]:
    try:
        logits_TV = reference.logits(params, cfg, batch, **options)
    except (LookupError, TypeError, ValueError):  # An edit has removed or reshaped a weight.
        return [np.inf] * (batch.targets.size + 1)
    return _summary(logits_TV, reference.cross_entropy(logits_TV, batch.targets[0]), batch)


def _long_range(cfg: ModelConfig, visible: Callable, score: Callable) -> list[float]:
    """Summarize the mask and the scores at all distances, which the short probe cannot reach."""
    farthest = min(cfg.max_positions, 2**20)
    distances = np.arange(-farthest, farthest)
    counts = [
        float(np.sum(visible(cfg, np.full(distances.shape, same), distances, causal=causal)))
        for same in (True, False)
        for causal in ([True, False] if cfg.encoder_layers else [True])
    ]
    products = np.array([[-300], [300]], np.float32)
    heads = np.arange(cfg.heads)[:, None, None]
    scores = score(cfg, products, heads, distances[:: farthest // 1000 + 1])
    return [*counts, float(np.log1p(np.abs(scores - products).max()))]


def _long_sequence_error(cfg: ModelConfig) -> float:
    """Return how far two layers are from the reference on a long sequence, as under a window."""
    length = min(cfg.max_positions, _LONG)
    small = replace(
        narrow(cfg),
        max_positions=length,
        decoder_layers=min(cfg.decoder_layers, 2),
        encoder_layers=min(cfg.encoder_layers, 1),
        experts_per_token=narrow(cfg).experts or 1,  # Rounding must not change the routing.
        vision_codes=0,
    )
    inputs = _probe_params(small), small, _probe_batch(small, length)
    differences = np.subtract(_by_this_code(*inputs), _by_reference(*inputs))
    return float(np.abs(differences).mean())


@cache
def _fingerprint(cfg: ModelConfig, code: str) -> list[float]:
    small = replace(narrow(cfg), vision_codes=0)
    inputs = _probe_params(small), small, _probe_batch(small, _LENGTH, stride=40)
    if code == edits.RELEASED:  # The tests show that it computes what the reference does.
        values = _by_reference(*inputs) + _long_range(cfg, reference.visible, reference.score)
        values.append(0.0)
    else:
        values = _by_this_code(*inputs) + _long_range(cfg, model.visible, model.score)
        values.append(_long_sequence_error(cfg))
    return np.nan_to_num(values, nan=1e9, posinf=1e9, neginf=-1e9).tolist()  # as JSON can hold them


def of_this_code(cfg: ModelConfig) -> list[float]:
    """Return the fingerprint of what model.py computes for the architecture of `cfg`."""
    return _fingerprint(_architecture(cfg), edits.version())


@cache
def _objective(cfg: ModelConfig, code: str) -> float:
    if code == edits.RELEASED:
        return 0.0
    small = replace(
        narrow(lora.base(cfg)), vision_codes=0, load_balance_weight=0, **vars(ModelFree())
    )
    batch = _probe_batch(small, _LENGTH)
    with jax.default_matmul_precision("highest"):
        sums = jax.jit(lambda params: model.objective(params, small, batch, model.Compute())[1])
        found = jax.device_get(sums(_probe_params(small)))
    return float(np.nan_to_num(found["objective"] - found["loss"])) / _LENGTH


def of_objective(cfg: ModelConfig) -> float:
    """Return what an edit of model.py adds to the cross-entropy on the probe."""
    return _objective(cfg, edits.version())


def has_objective(cfg: ModelConfig, stored: float | None) -> bool:
    """Return whether this code minimizes the loss that has the `stored` fingerprint."""
    return stored is None or bool(np.isclose(of_objective(cfg), stored, rtol=1e-3, atol=1e-4))


def of_transformers(cfg: ModelConfig) -> list[float]:
    """Return the fingerprint that transformers, and unedited code, would give."""
    return _fingerprint(_architecture(cfg), edits.RELEASED)


def are_equal(ours: list[float], theirs: list[float]) -> bool:
    """Return whether two fingerprints differ only by rounding."""
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE)


def matches_transformers(cfg: ModelConfig) -> bool:
    """Return whether this code computes the unedited model on the probe."""
    return not edits.is_edited() or are_equal(of_this_code(cfg), of_transformers(cfg))


def matches_transformers_on(params: Params, cfg: ModelConfig, fetch: Callable) -> bool:
    """Return whether this code computes the unedited model on these weights, which lack adapters.

    `fetch(weight, index)` brings one layer of a weight to the host. All hosts call this together.
    """
    text_only = replace(cfg, image_size=0, vision_codes=0)
    batch = _probe_batch(text_only, min(_LENGTH, cfg.max_positions))
    ours = _by_this_code(params, text_only, batch)
    theirs = _by_reference(params, text_only, batch, fetch=fetch)
    return np.allclose(ours, theirs, rtol=1e-4, atol=1e-3)


def verify(cfg: ModelConfig, stored: list[float] | None, name: str) -> None:
    """Raise unless this code computes the model `name`, which has the `stored` fingerprint."""
    if stored is not None and not are_equal(of_this_code(cfg), stored):
        refuse(name)


def is_overridden() -> bool:
    """Return whether the user means to run old weights under a new architecture."""
    return os.environ.get(OVERRIDE) == "1"


def refuse(name: str) -> None:
    """Raise because other code computed the model `name`, unless the user has allowed that."""
    if not is_overridden():
        raise UserError(
            f"{name} was trained with a model.py that computes different logits than this one. Use "
            f"that code, or set {OVERRIDE}=1 to run its weights under this architecture anyway."
        )
