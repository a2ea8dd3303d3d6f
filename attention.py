"""The faster forms of model.py's attention, and the choice between them.

Tiles follow any edit of `model.visible` within a document, and of `model.score`. Fused kernels
follow only the first. Numeric probes find what a form cannot follow, and it steps aside aloud.
"""

import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plaintrain.nn import long_rows
from plaintrain.settings import ModelConfig, UserError

# B batch, T query length, S key length, H heads, G heads of keys and values, K head width

KernelName = Literal["xla", "splash", "interpreted splash", "cudnn"]
Kind = Literal["causal", "both ways", "across"]  # The last is from targets to their source.

_LONGEST_FOR_CUDNN = 8192  # It takes the mask as a dense array.
_WANTS_MASK_GRADIENT = "jax._src.cudnn.fused_attention_stablehlo.should_export_dbias"


def best_kernel(
    cfg: ModelConfig, device: Any, precision: str, length: int, ring: int
) -> KernelName:
    """The fused kernel that `device` has for rows of this `length`, else XLA's operations."""
    if device.platform == "tpu":  # Splash does not compile for v3, or in fp16.
        is_new = device.device_kind not in ("TPU v2", "TPU v3")
        return "splash" if is_new and precision == "bf16" else "xla"
    K, widest = cfg.head_size, 256 if generation(device) >= 9 else 128
    fits = K % 8 == 0 and widest >= K and length <= _LONGEST_FOR_CUDNN and ring == 1
    return "cudnn" if generation(device) >= 8 and fits and precision in ("bf16", "fp16") else "xla"


def generation(device: Any) -> float:
    """An NVIDIA card's compute capability: 8 for Ampere, 9 for Hopper. Other devices have 0."""
    is_nvidia = re.search("NVIDIA|Tesla|Quadro|GeForce|GRID", device.device_kind)
    return float(device.compute_capability) if is_nvidia else 0


class Definition(NamedTuple):
    """Attention as model.py has it."""

    cfg: ModelConfig
    kind: Kind
    visible: Callable
    score: Callable
    dense: Callable

    def mask(self, same_document: Any, distance: Any) -> Any:
        distance = distance * (self.kind != "across")
        return self.visible(self.cfg, same_document, distance, causal=self.kind == "causal")

    def scored(self, product: Any, head: Any, distance: Any) -> Any:
        return self.score(self.cfg, product, head, distance * (self.kind != "across"))


def _reach(ours: Definition, length: int) -> long_rows.Reach | None:
    """What it does in a row of `length`. None if it lets one document see another."""

    def within(distance: np.ndarray, same_document: bool = True) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(ours.mask(np.full(distance.shape, same_document), distance), bool)

    distances = np.arange(1 - length, length, dtype=np.int32)
    if within(distances, same_document=False).any():
        return None
    seen = distances[within(distances)]
    nearest, farthest = int(seen.min(initial=length)), int(seen.max(initial=-length))
    is_plain = nearest in (0, 1 - length) and len(seen) == length - nearest
    heads = np.arange(ours.cfg.heads)[:, None]
    products = np.array([-300, 0.3, 300], "f")[:, None, None]
    some = distances[:: len(distances) // 4096 + 1]
    score = None if np.all(ours.scored(products, heads, some) == products) else ours.scored
    return long_rows.Reach(ours.mask, within, score, nearest, farthest, is_plain)


def _is_as_a_tile(ours: Definition, length: int) -> bool:
    """Whether dense attention and its gradient are a tile's, on small and on very large scores."""
    H, K, rng = ours.cfg.heads, ours.cfg.head_size, np.random.default_rng(0)
    q, d_out = rng.normal(size=(2, 16, H, K)).astype("f")
    k, v = rng.normal(size=(2, 16, ours.cfg.kv_heads or H, K)).astype("f")
    q *= np.geomspace(0.1, 100, 16)[:, None, None]
    places, heads = np.geomspace(1, length, 16).astype(np.int32), np.arange(H)
    distance, seen = places[:, None] - places, (rng.random((16, 16)) < 0.7) | np.eye(16, dtype=bool)

    def dense(*qkv: Array) -> Array:
        return ours.dense(ours.cfg, *(x[None] for x in qkv), seen[None], heads, distance)[0]

    def tile(q: Array, k: Array, v: Array) -> Array:
        score = partial(ours.score, ours.cfg, head=heads[:, None, None], distance=distance)
        mask = long_rows.Mask(None, None, False, seen, score)
        qkv = (x.swapaxes(0, 1) for x in (q * K**-0.5, k, v))
        return long_rows.PLAIN.forward(*qkv, mask)[0].swapaxes(0, 1)

    @jax.jit
    def results(*qkv: Array) -> list[list[Array]]:
        return [[out, *pull(d_out)] for out, pull in (jax.vjp(f, *qkv) for f in (dense, tile))]

    with jax.default_matmul_precision("highest"):
        pairs = zip(*jax.device_get(results(q, k, v)), strict=True)
    return all(abs(a - b).max() < 1e-3 * abs(b).max() for a, b in pairs)


@cache
def _probed(ours: Definition, length: int) -> tuple[long_rows.Reach | None, bool]:
    with ThreadPoolExecutor(1) as thread:  # It knows nothing of the step that is being traced.
        return thread.submit(lambda: (_reach(ours, length), _is_as_a_tile(ours, length))).result()


def faster_form(ours: Definition, kernel: KernelName, ring: int, length: int) -> Callable | None:
    """A function of q, k, v, their segments and the heads' numbers. Padding gets any output."""
    reach, is_as_a_tile = _probed(ours, ring * length)
    if not (reach and is_as_a_tile):
        edit = "dense_attention was edited" if reach else "visible looks across documents"
        if ring > 1:
            raise UserError(f"model.{edit}, which a ring cannot follow; leave --mesh.seq out.")
        warnings.warn(f"model.{edit}, so attention is dense, not fused or in tiles.", stacklevel=1)
        return None
    if reach.score and kernel != "xla":
        warnings.warn("model.score was edited, so attention is in tiles, not fused.", stacklevel=1)
    elif kernel.endswith("splash"):
        from plaintrain.nn import splash  # Pallas is slow to import.

        interpret = kernel != "splash"
        if ring == 1 and length <= splash.LONGEST:
            return partial(splash.attend_whole, reach, interpret=interpret)
        if reach.is_plain:  # It is built for one mask, and any other differs from tile to tile.
            tile = splash.as_tiles(interpret=interpret)
            return partial(long_rows.attend, reach, block=splash.LONGEST, ring=ring, kernel=tile)
    elif kernel == "cudnn" and ring == 1:
        return partial(_cudnn, reach)
    return partial(long_rows.attend, reach, block=ours.cfg.attention_block, ring=ring)


def _cudnn(reach: long_rows.Reach, *arrays: Array) -> Array:
    def padded(x: Array) -> Array:  # With a mask, its backward pass can give NaN at other lengths.
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % 128), *[(0, 0)] * (x.ndim - 2)])

    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = map(padded, arrays[:5])
    distance_TS = jnp.arange(q_BTHK.shape[1])[:, None] - jnp.arange(k_BSGK.shape[1])
    visible_BTS = reach.mask(q_segments_BT[:, :, None] == k_segments_BS[:, None], distance_TS)
    visible_BTS |= q_segments_BT[:, :, None] == 0  # So that no query is left without a key.
    options: Any = {"mask": visible_BTS[:, None], "is_causal": reach.nearest >= 0}
    # Before 0.11.1, JAX would have cuDNN compute the mask's gradient too.
    with mock.patch(_WANTS_MASK_GRADIENT, lambda *_: False, create=True):
        y = jax.nn.dot_product_attention(q_BTHK, k_BSGK, v_BSGK, **options, implementation="cudnn")
    return y[:, : arrays[0].shape[1]]
