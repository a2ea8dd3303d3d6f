"""What moe_tiny's step costs with more experts, in blocks and with the ragged product.

python -m benchmarks.experts
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import jax
import numpy as np

import model
from config import PRESETS


def gradient(experts: int, per_token: int, ragged: bool) -> Callable[[], float]:
    """A function that takes the gradient of the preset's batch, and gives the seconds."""
    cfg = PRESETS["moe_tiny"]
    net = replace(cfg.model, vocab_size=1024, experts=experts, experts_per_token=per_token)
    net = net if experts else replace(net, mlp_width=per_token * net.mlp_width)
    ids = np.random.default_rng(0).integers(1024, size=(cfg.rows_on_cpu, cfg.seq_len))
    ones = np.ones_like(ids)
    batch = model.Batch(
        tokens=ids, targets=ids, weights=ones * 1.0, positions=ones.cumsum(1), segments=ones
    )
    params = model.init_params(net, jax.random.key(0))
    gradient = jax.jit(jax.grad(lambda w, rows: model.objective(w, net, rows)[0]))
    with mock.patch("plaintrain.nn.experts.tuning", on_tpu=lambda: ragged):
        step = gradient.lower(params, batch).compile()

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready(step(params, batch))
        return time.perf_counter() - start

    return seconds


def main() -> None:
    cases = {"a plain MLP as wide as 2": gradient(0, 2, False)}
    for experts, per_token in (8, 2), (32, 2), (8, 8):
        for form, ragged in ("in blocks", False), ("ragged", True):
            cases[f"{per_token} of {experts}, {form}"] = gradient(experts, per_token, ragged)
    times = zip(*([case() for case in cases.values()] for _ in range(21)), strict=True)
    for name, own in zip(cases, times, strict=True):
        print(f"| {name} | {1000 * statistics.median(own):.0f} |")


if __name__ == "__main__":
    main()
