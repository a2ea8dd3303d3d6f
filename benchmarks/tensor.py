"""What --mesh.tensor saves a device and costs in collectives, and llama_70b's memory as arithmetic.

    python -m benchmarks.tensor

llama_1b's step is compiled for simulated CPU devices, with one batch for all. Nothing runs.
"""

import math
from dataclasses import replace
from typing import Any

import jax

import model
import train
import utils
from config import PRESETS
from plaintrain.perf import advice, hlo, plan

jax.config.update("jax_num_cpu_devices", 4)
_GIB = 2**30


def compiled(devices: int) -> None:
    """Print the compiler's bytes a device, and the collectives of a step."""
    cfg = PRESETS["llama_1b"]
    cfg = replace(cfg, seq_len=512, model=replace(cfg.model, remat="full"))
    mesh = utils.make_mesh(jax.devices()[:devices], tensor=devices)
    step: Any = train.make_train_step(cfg, mesh, steps=10)
    state = train.state_shapes(cfg, mesh)
    step = step.lower(state, plan.batch_shapes(cfg, mesh, rows=4)).compile()
    memory, found = step.memory_analysis(), hlo.collectives(step.as_text())
    tables = advice.bytes_a_device([state.params["embed"], state.params["head"]])
    print(
        f"--mesh.tensor {devices}: {memory.argument_size_in_bytes / _GIB:.2f} GiB of state, "
        f"{tables / advice.bytes_a_device(state.params):.0%} of it the vocabulary's; "
        f"{memory.temp_size_in_bytes / _GIB:.2f} GiB of temporaries",
        *(f"{count} {kind}, {size / _GIB:.2f} GiB" for kind, (count, size) in found.items()),
        sep="; ",
        flush=True,
    )


def arithmetic(devices: int) -> None:
    """Print the parts of llama_70b's memory that follow from its shapes."""
    cfg = PRESETS["llama_70b"]
    net, sizes = cfg.model, {"tensor": cfg.mesh.tensor, "fsdp": devices // cfg.mesh.tensor}

    def held(table: Any) -> float:
        return sum(
            math.prod(spec.shape) / math.prod(sizes[a] for a in spec.partition(**sizes) if a)
            for spec in jax.tree.leaves(table)
        )

    table = model.param_table(net)
    weights, tables = held(table), held([table["embed"], table["head"]])
    inputs = 2 * net.decoder_layers * cfg.rows_per_accelerator * cfg.seq_len * net.width
    print(
        f"llama_70b on {devices}: {12 * weights / _GIB:.1f} GiB of state, {tables / weights:.0%} "
        f"of it the vocabulary's; {4 * weights / _GIB:.1f} of gradient; {inputs / _GIB:.1f} of "
        "the layers' inputs in bf16"
    )


if __name__ == "__main__":
    for devices in 1, 2, 4:
        compiled(devices)
    for devices in 32, 64, 256:
        arithmetic(devices)
