"""How a step's memory grows with the row and shrinks with the ring, and the time of a long step.

    python -m benchmarks.long_rows

The model is llama_tiny on simulated CPU devices, and a row is one document.
"""

import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import train
import utils
from config import PRESETS
from model import Batch

jax.config.update("jax_num_cpu_devices", 8)


def measure(length: int, ring: int, *, run: bool = False) -> None:
    cfg = PRESETS["llama_tiny"]
    cfg = replace(cfg, model=replace(cfg.model, vocab_size=1024))
    mesh = utils.make_mesh(jax.devices()[:ring], seq=ring)
    ids = np.random.default_rng(0).integers(0, 1024, (1, length + 1), np.int32)
    ones = np.ones((1, length), np.int32)
    batch = Batch(
        tokens=ids[:, :-1],
        targets=ids[:, 1:],
        weights=ones.astype(np.float32),
        positions=ones.cumsum(1, np.int32) - 1,
        segments=ones,
    )
    step: Any = train.make_train_step(cfg, mesh, steps=10)
    step = step.lower(train.state_shapes(cfg, mesh), batch).compile()
    line = f"{length:>9,} tokens, ring of {ring}: "
    line += f"{step.memory_analysis().temp_size_in_bytes / 2**20:7,.0f} MiB a device"
    if run:
        state, start = train.init_state(cfg, mesh), time.perf_counter()
        loss = step(state, batch)[1]["loss"].item()
        line += f", loss {loss:.2f} after {time.perf_counter() - start:.0f} s"
    print(line, flush=True)


if __name__ == "__main__":
    measure(32_768, 1, run=True)
    for ring in 1, 2, 4, 8:
        measure(327_680, ring)
