"""Compile a preset's training step for a TPU slice, without a TPU, and print its memory.

    pip install "jax[tpu]"
    python -m benchmarks.tpu_memory --preset llama_7b --topology v5e:4x8

The slice is 8 v5e chips unless --topology names another. All other flags are train.py's, but no
tokenizer is read, so the tiny presets need --model.vocab-size. The compiler refuses a step that
does not fit a chip.
"""

import os

# Set before JAX is imported, so that the TPU library looks for no real machine.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
)

import argparse
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import data
import train
import utils
from config import parse_args
from tokenizer import load_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--topology", default="v5e:2x4")
    known, flags = parser.parse_known_args()
    cfg = parse_args(flags)
    devices = get_topology_desc(known.topology, platform="tpu").devices
    mesh = utils.make_mesh(devices, fsdp=cfg.mesh.fsdp)
    rows = cfg.batch_size or cfg.rows_per_accelerator * mesh.size

    row = data.pack_pairs([], [], cfg.seq_len, load_tokenizer("bytes"))
    if side := cfg.model.image_size:
        source = data.pack([], cfg.model.image_tokens + cfg.seq_len, pad=0)
        row = replace(row, source=replace(source, pixels=np.zeros((side, side, 3), np.uint8)))
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding),
        row if cfg.model.encoder_layers else replace(row, source=None),
    )
    step: Any = train.make_train_step(cfg, mesh, steps=100_000)
    memory = step.lower(train.state_shapes(cfg, mesh), batch).compile().memory_analysis()
    print(f"{rows // mesh.size} rows of {cfg.seq_len} tokens a chip, {utils.precision(cfg, mesh)}")
    print(f"state: {memory.argument_size_in_bytes / 2**30:.1f} GiB")
    print(f"peak memory: {memory.peak_memory_in_bytes / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
