"""Compile a preset's training step for 8 TPU v5e chips, without a TPU, and print its memory.

    pip install "jax[tpu]"
    python -m benchmarks.tpu_memory --preset bart_base

It takes train.py's flags but reads no tokenizer, so bart_tiny needs --model.vocab-size.
The compiler refuses a step that does not fit a chip's 16 GiB.
"""

import os

# Set before JAX is imported, so that the TPU library looks for no real machine.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
)

from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import data
import train
import utils
from config import parse_args
from tokenizer import load_tokenizer


def main() -> None:
    cfg = parse_args()
    mesh = utils.make_mesh(get_topology_desc("v5e:2x4", platform="tpu").devices)
    rows = cfg.batch_size or cfg.rows_per_accelerator * mesh.size

    def shapes(tree: Any, spec: P, *leading: int) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), tree
        )

    state = shapes(jax.eval_shape(lambda: train.init_state(cfg, mesh)), P())
    batch = shapes(data.pack_pairs([], [], cfg.seq_len, load_tokenizer("bytes")), P("data"), rows)
    step: Any = train.make_train_step(cfg, mesh, steps=100_000)
    memory = step.lower(state, batch).compile().memory_analysis()
    print(f"{rows // mesh.size} rows of {cfg.seq_len} tokens a chip, {utils.precision(cfg, mesh)}")
    print(f"peak memory: {memory.peak_memory_in_bytes / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
