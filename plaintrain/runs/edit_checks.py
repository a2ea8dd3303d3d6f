"""Before edited code trains or generates, check that the fast paths still follow the plain model.

The comparisons are those of --check, on a narrow model. Each verdict is cached for one version of
the code.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from jax.sharding import Mesh

import utils
from plaintrain import edits, fingerprint
from plaintrain.inputs import cache
from plaintrain.nn import lora
from plaintrain.runs import comparisons
from plaintrain.runs.comparisons import Comparison
from plaintrain.settings import Config, ModelConfig, ModelFree, UserError
from plaintrain.system import hosts
from plaintrain.system.console import say

_SHORTEST, _LONGEST = 64, 4096  # tokens in the test model's sequences
_MOST_AT_ONCE = 2**13  # tokens in a batch that the plain model computes in one piece
_DENSE = 2**30
_kv_verdicts: dict[str, bool] = {}


def dense(net: ModelConfig) -> ModelConfig:
    """Return a model whose attention is dense at every length."""
    return replace(net, attention_block=_DENSE)


def with_dense_attention(cfg: Config) -> Config:
    """Return a run that uses neither a fused kernel nor tiles."""
    return replace(cfg, attention="xla", model=dense(cfg.model))


def kv_cache_agrees(net: ModelConfig, cfg: Config | None = None) -> bool:
    """Return whether generation may use the KV cache, and warn once if not."""
    if not edits.is_edited():
        return True
    small = fingerprint.narrow(replace(lora.base(net), **vars(ModelFree())))
    name = f"kv-cache-{cache.digest(edits.version(), asdict(small))}"

    def compare() -> bool:
        with suppress(Exception):  # An edit may not even run on one token at a time.
            return comparisons.compare_kv_cache(small, comparisons.random_params(small)).passed
        return False

    if name not in _kv_verdicts:
        _kv_verdicts[name] = cache.cached_json(cfg or Config(), name, compare, share=False)
        if not _kv_verdicts[name]:
            say(
                "Warning: with your edit, the KV cache gives other logits than a forward pass. "
                "Generation will recompute the whole sequence for every token instead.",
                aside=True,
            )
    return _kv_verdicts[name]


def _narrow_run(cfg: Config, mesh: Mesh) -> Config:
    """Return a small run that takes the same paths through the code as `cfg`."""
    net = cfg.model
    length = min(max(cfg.seq_len, _SHORTEST), _LONGEST)
    small = replace(
        fingerprint.narrow(net, utils.tensor_size(mesh)),
        max_positions=length,
        attention_block=length // 4,  # Even a run of short sequences may score long ones in tiles.
        mlp_chunk=length // 4 if cfg.seq_len > net.mlp_chunk else length,
        loss_chunk=3 * length // 4,
        unroll=False,
    )
    return Config(
        model=small,
        optim=replace(cfg.optim, lr=0, accum=1),
        seq_len=length,
        batch_size=2 * utils.batch_shards(mesh) * min(cfg.accum, 2),
        accum=min(cfg.accum, 2),
        gradient_release=cfg.gradient_release,
        precision=utils.precision(cfg, mesh),  # type: ignore[arg-type]
        attention="xla" if utils.attention_kernel(cfg, mesh) == "xla" else cfg.attention,
    )


def _compare(small: Config, mesh: Mesh, gradients: Callable) -> str:
    """Return what differs from the plain model, or "" if nothing does."""
    params = comparisons.random_params(small.model)
    at_once = (small.batch_size or 0) * small.seq_len <= _MOST_AT_ONCE

    def compare(cfg: Config) -> Comparison:
        found = comparisons.compare_gradients(cfg, mesh, params, gradients, at_once=at_once)
        return Comparison(*hosts.exchange(found)[0])

    found = compare(replace(small, precision="fp32", attention="xla"))  # This shows small errors.
    if found.passed and utils.attention_kernel(small, mesh) != "xla":
        found = compare(small)  # Fused kernels need 16 bits, whose rounding is not their fault.
        if not found.passed and found.error < 2 * compare(replace(small, attention="xla")).error:
            return ""
    if found.passed:
        return ""
    return f"the gradient of {found.where} differs from the plain model's by {found.error:.1%}"


def _splits(cfg: Config, mesh: Mesh) -> str:
    """Name the ways in which the run divides its work."""
    splits = {
        f"--mesh.seq {utils.ring_size(mesh)}": utils.ring_size(mesh) > 1,
        f"--mesh.tensor {utils.tensor_size(mesh)}": utils.tensor_size(mesh) > 1,
        f"--mesh.fsdp {utils.fsdp_size(mesh)}": utils.fsdp_size(mesh) > 1,
        "the batch split over devices": utils.batch_shards(mesh) > 1,
        "--accum": cfg.accum > 1,
        "--gradient-release": cfg.gradient_release,
        "--model.mlp-chunk": cfg.model.mlp_chunk < cfg.seq_len,
    }
    return " and ".join(name for name, is_used in splits.items() if is_used) or "the chunked loss"


def _check_gradients(small: Config, mesh: Mesh, gradients: Callable) -> str:
    """Return why attention must be dense, or "". Raise if even dense attention disagrees."""
    say("The code has been edited, so it is compared with the plain model on one device.")
    try:
        if not (with_fast_attention := _compare(small, mesh, gradients)):
            return ""
        difference = _compare(with_dense_attention(small), mesh, gradients)
    except Exception as error:
        error.add_note("This was a narrow copy of the model, so take every size from cfg.")
        raise
    if not difference:
        return with_fast_attention
    raise UserError(
        f"the check of your edit failed for the gradients: with {_splits(small, mesh)}, "
        f"{difference}. The edit may mix values that lie on different devices or in different "
        "chunks. Change the edit, or train without that."
    )


def needs_dense_attention(cfg: Config, mesh: Mesh, gradients: Callable) -> bool:
    """Check edited code on the run's mesh. Return whether only dense attention follows the edit."""
    if not edits.is_edited():
        return False
    small = _narrow_run(cfg, mesh)
    kernel = utils.attention_kernel(cfg, mesh)
    name = f"gradients-{cache.digest(edits.version(), asdict(small), dict(mesh.shape), kernel)}"
    verdict = ""
    if not all(hosts.exchange((cache.cache_folder(cfg) / name).exists())):
        verdict = _check_gradients(small, mesh, gradients)
    verdict = hosts.exchange(cache.cached_json(cfg, name, lambda: verdict, share=False))[0]
    if verdict:
        say(
            f"Warning: fused or tiled attention cannot follow your edit ({verdict}). This run uses "
            "dense attention instead, which is slower and needs more memory."
        )
    kv_cache_agrees(cfg.model, cfg)
    return bool(verdict)
