"""The device mesh, how arrays are sharded over it, the precision, and the tools around a run.

The mesh has the axes "data" (copies of the model), "fsdp" (shards of one copy) and "seq" (devices
that split a sequence). With tensor parallelism, it has a fourth axis, "tensor". The batch is split
over the first two.
"""

import atexit
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import attention
import model
from plaintrain import trees
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import console, hosts

# The dtype of the activations, and the precision of a float32 matmul. By default, accelerators
# would round its inputs.
_PRECISIONS = {
    "fp32": ("float32", "highest"),
    "tf32": ("float32", "tensorfloat32"),
    "bf16": ("bfloat16", "default"),
    "fp16": ("float16", "default"),
}
# Send every matmul to cuBLAS, and do not merge matmuls, since their results would be copied apart.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
_MEMORY_SECONDS = 1

# --- The mesh ---


def make_mesh(
    devices: list[Any] | None = None, *, fsdp: int = 1, seq: int = 1, tensor: int = 1
) -> Mesh:
    """Arrange `devices`, or all devices. An `fsdp` of 0 takes all that `seq` and `tensor` leave."""
    devices = devices or jax.devices()
    left = len(devices)
    taken: list[str] = []
    for flag, size in ("--mesh.tensor", tensor), ("--mesh.seq", seq), ("--mesh.fsdp", fsdp):
        if size and left % size:
            what = f"the number of devices, {left}"
            if taken:
                what = f"{left}, which is {len(devices)} devices over {' and '.join(taken)}"
            fitting = " or ".join(str(n) for n in range(1, left + 1) if left % n == 0)
            raise UserError(f"{flag} {size} does not divide {what}; give {fitting}.")
        if size > 1:
            left //= size
            taken.append(f"{flag} {size}")
    sizes = {"data": left if fsdp else 1, "fsdp": fsdp or left, "seq": seq}
    if tensor > 1:
        sizes["tensor"] = tensor
    arranged = hosts.arranged(devices, tuple(sizes.values()))
    return Mesh(arranged, tuple(sizes), (AxisType.Auto,) * len(sizes))


def fsdp_size(mesh: Mesh) -> int:
    """Return how many devices shard one copy of the model."""
    return mesh.shape.get("fsdp", 1)


def ring_size(mesh: Mesh) -> int:
    """Return how many devices split a sequence."""
    return mesh.shape.get("seq", 1)


def tensor_size(mesh: Mesh) -> int:
    """Return how many devices split the heads and the MLP of a layer."""
    return mesh.shape.get("tensor", 1)


def batch_shards(mesh: Mesh) -> int:
    """Return into how many parts the batch is split."""
    return mesh.size // ring_size(mesh) // tensor_size(mesh)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Return a batch's sharding. In ring attention, each device gets whole sequences to slice."""
    batch_axes = tuple(axis for axis in mesh.axis_names if axis not in ("seq", "tensor"))
    return NamedSharding(mesh, P(batch_axes))


def host_indexes(mesh: Mesh, batch_size: int) -> list[int]:
    """Return the indexes of the sequences that go to this host's devices."""
    parts = batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted({index for part in parts if part for index in range(batch_size)[part[0]]})


def partitions(table: trees.Params, mesh: Mesh) -> trees.Params:
    """Return the PartitionSpec of each parameter in `table`."""
    return jax.tree.map(lambda spec: spec.partition(fsdp_size(mesh), tensor_size(mesh)), table)


def copy_axes(mesh: Mesh, partition: P) -> tuple[str, ...]:
    """Return the axes along which devices hold the same shard of a weight."""
    return tuple(axis for axis in mesh.axis_names if axis not in partition)


def shardings(tree: Any, cfg: ModelConfig, mesh: Mesh) -> Any:
    """Return the sharding of each array in `tree`.

    A parameter is sharded as the table says. So are the optimizer's moments, because they are
    nested under the same names. Every other array is replicated.
    """
    table = dict(jax.tree.leaves_with_path(model.param_table(cfg)))

    def sharding_of(path: tuple, x: Any) -> NamedSharding:
        names = tuple(key for key in path if isinstance(key, jax.tree_util.DictKey))
        # Find the longest suffix of the path that names a parameter.
        spec = next((table[names[n:]] for n in range(len(names)) if names[n:] in table), None)
        if spec is None or spec.shape != x.shape:
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, spec.partition(fsdp_size(mesh), tensor_size(mesh)))

    return jax.tree.map_with_path(sharding_of, tree)


def placed(tree: Any, cfg: ModelConfig, mesh: Mesh) -> Any:
    """Constrain `tree` to its `shardings`, inside a jit."""
    return jax.lax.with_sharding_constraint(tree, shardings(tree, cfg, mesh))


def shapes_of(make: Callable[[], Any], cfg: ModelConfig, mesh: Mesh) -> Any:
    """Return the shapes, dtypes and shardings of what `make` would return, without running it."""
    shapes = jax.eval_shape(make)
    return jax.tree.map(lambda x, to: x.update(sharding=to), shapes, shardings(shapes, cfg, mesh))


# --- Precision and kernels ---


def precision(cfg: Config, mesh: Mesh) -> str:
    """Return `cfg.precision`, with "auto" resolved for these devices."""
    if cfg.precision != "auto":
        return cfg.precision
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return "fp32"
    if 0 < attention.compute_capability(device) < 8:  # A T4, P100 or V100 has no bf16.
        # fp16 needs loss scaling, which --gradient-release cannot do.
        return "fp32" if cfg.gradient_release else "fp16"
    return "bf16"


def attention_kernel(cfg: Config, mesh: Mesh) -> attention.KernelName:
    """Return `cfg.attention`, resolved for these devices."""
    device = mesh.devices.flat[0]
    length = cfg.model.image_tokens + cfg.seq_len
    if cfg.attention == "splash" and device.platform == "cpu":
        return "interpreted splash"
    best = attention.best_kernel(cfg.model, device, precision(cfg, mesh), length, ring_size(mesh))
    if cfg.attention == "splash" and best != "splash":
        raise UserError("--attention splash needs a TPU from v4 on and bf16; give auto instead.")
    return "xla" if cfg.attention == "xla" else best


def is_fp16(cfg: Config, mesh: Mesh) -> bool:
    """Return whether the run uses fp16, and so needs a loss scale."""
    return precision(cfg, mesh) == "fp16"


def compute(cfg: Config, mesh: Mesh) -> model.Compute:
    """Return how a forward pass inside a shard_map is carried out."""
    sizes: Any = {"fsdp": fsdp_size(mesh), "tensor": tensor_size(mesh), "seq": ring_size(mesh)}
    dtype, _ = _PRECISIONS[precision(cfg, mesh)]
    return model.Compute(dtype, attention_kernel(cfg, mesh), **sizes)


def matmul_precision(cfg: Config, mesh: Mesh) -> Any:
    """Return a context in which float32 matmuls are as exact as `cfg` asks."""
    return jax.default_matmul_precision(_PRECISIONS[precision(cfg, mesh)][1])


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    """Return the options for the training step's jit. XLA_FLAGS overrules them."""
    options = _GPU_OPTIONS if attention.compute_capability(mesh.devices.flat[0]) else {}
    return {k: v for k, v in options.items() if k not in os.environ.get("XLA_FLAGS", "")}


def can_check_vma(cfg: Config, mesh: Mesh) -> bool:
    """Return whether shard_map can track which values vary. Fused kernels do not support that."""
    return attention_kernel(cfg, mesh) == "xla"


def cond(mesh: Mesh, condition: Any, if_true: Callable, if_false: Callable, *inputs: Any) -> Any:
    """Act as `lax.cond`. A GPU computes both and selects, as a branch would wait for the host."""
    if mesh.devices.flat[0].platform != "gpu":
        return jax.lax.cond(condition, if_true, if_false, *inputs)
    return jax.tree.map(partial(jax.numpy.where, condition), if_true(*inputs), if_false(*inputs))


# --- Around a run ---


def track_memory(folder: Path) -> Callable[[], None]:
    """Keep a profile for `jax-smi --dir_prefix FOLDER` fresh. Return a function that stops this.

    jax-smi's own thread cannot be stopped, and aborts a process that ends while it is inside JAX.
    """
    if jax.process_index():
        folder = folder.with_name(f"{folder.name}-{jax.process_index()}")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.resolve() / "memory.prof.new"
    ended = threading.Event()

    def refresh() -> None:
        while True:
            jax.profiler.save_device_memory_profile(draft)
            draft.replace(draft.with_name("memory.prof"))
            if ended.wait(_MEMORY_SECONDS):
                return

    def stop() -> None:
        ended.set()
        thread.join(10)  # Time out, since the devices can hang after another host dies.

    thread = threading.Thread(target=refresh, name="jax-smi", daemon=True)
    thread.start()
    atexit.register(stop)
    return stop


def start_wandb(cfg: Config, id: str, name: str, folder: Path, **resolved: int) -> Any:
    """Start the wandb run `id`, or resume it."""
    import wandb

    logger = wandb.init(
        mode=cfg.wandb,
        project=cfg.wandb_project or os.environ.get("WANDB_PROJECT", "plaintrain"),
        name=os.environ.get("WANDB_NAME", name),
        id=id,
        resume="allow" if cfg.wandb == "online" else None,
        dir=folder,
        config=console.without_secrets(asdict(cfg)) | resolved,
        settings=wandb.Settings(finish_timeout=60),  # By default, wandb would wait forever.
    )
    # We avoid log(step=...), which would drop the steps that a resumed run logs a second time.
    logger.define_metric("*", step_metric="step")
    return logger
