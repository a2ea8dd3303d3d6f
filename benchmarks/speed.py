"""Time a training step against transformers on PyTorch, eager and compiled, on a CPU, GPU or TPU.

    python -m benchmarks.speed
    python -m benchmarks.speed --lora HuggingFaceTB/SmolLM2-135M     # LoRA, against peft

All sides have the preset's model, dropout, clipping and AdamW, and train on the same full sequences
of random ids, in float32 on a CPU and in bf16 elsewhere. Each side runs in its own process, so that
its peak memory can be measured. The sides take turns, so that a change in the machine's load
affects them all. On GPUs, they share the first GPU. On a TPU, plaintrain runs alone, on all chips.
"""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import tyro

from config import PRESETS, Config

# JAX and PyTorch are imported where they are used, so that neither counts in the other's memory.


class Setting(NamedTuple):
    """The devices and the workload. plaintrain's process chooses them, and the others follow."""

    platform: str
    devices: str
    batch_size: int
    config: dict[str, Any]  # the model's config.json, for transformers
    flops: float  # per step
    peak: float | None  # the devices' FLOP/s, from the data sheet


class Side(NamedTuple):
    """The measurements that one side of the comparison offers."""

    steps: Callable[[int], None]  # runs that many steps, and returns when they are done
    matmul: Callable[[], float]  # measures the FLOP/s of a bare matmul
    device_bytes: Callable[[], int]  # returns the peak device memory so far; 0 on a CPU
    setting: Setting | None = None


def random_ids(cfg: Config, batch_size: int) -> np.ndarray:
    """Return the sources, the inputs and the targets, as one array of shape (3, batch, length)."""
    shape = 3, batch_size, cfg.seq_len
    return np.random.default_rng(0).integers(5, 30_000, shape, np.int32)


def matmul_speed(platform: str, make_matmul: Callable[[int], Callable[[], object]]) -> float:
    """Return the FLOP/s of the fastest of ten matmuls of square matrices."""
    size = 2048 if platform == "cpu" else 16384
    matmul = make_matmul(size)
    return 2 * size**3 / min(seconds(matmul) for _ in range(10))


def seconds(function: Callable[[], object]) -> float:
    """Return how long a call of `function` takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def plaintrain_side(cfg: Config) -> Side:
    """Build plaintrain's model and step, and choose the setting for all sides."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU is shared.
    import jax
    import jax.numpy as jnp

    import convert
    import train
    import utils
    from model import Batch, Source
    from plaintrain.hf import families
    from plaintrain.inputs.tokenizer import load_tokenizer
    from plaintrain.system import flops, memory

    device = jax.devices()[0]
    if cfg.init:  # Load only the model's shapes, because all sides have random weights.
        net = convert.load_config(convert.find_model(cfg.init, weights=False), cfg.model)
        cfg = replace(cfg, model=net)
    mesh = utils.make_mesh(jax.devices() if device.platform == "tpu" else [device])
    is_cpu = device.platform == "cpu"
    batch_size = cfg.rows_on_cpu if is_cpu else cfg.rows_per_accelerator * mesh.size
    sources, tokens, targets = random_ids(cfg, batch_size)
    packing = {"segments": np.ones_like(tokens), "positions": np.ones_like(tokens).cumsum(1) - 1}
    source = Source(tokens=sources, **packing) if cfg.model.encoder_layers else None
    weights = np.ones(tokens.shape, np.float32)
    batch = Batch(tokens=tokens, targets=targets, weights=weights, source=source, **packing)
    batch = jax.device_put(batch, utils.batch_sharding(mesh))
    cfg = memory.fitted(cfg, mesh, batch)
    state = train.init_state(cfg, mesh)
    train_step = train.make_train_step(cfg, mesh, 10_000)

    def steps(count: int) -> None:
        nonlocal state
        for _ in range(count):
            state, _ = train_step(state, batch)
        jax.block_until_ready(state)

    def make_matmul(size: int) -> Callable[[], object]:
        x = jnp.ones((size, size), "float32" if is_cpu else "bfloat16")
        return lambda: (x @ x).block_until_ready()

    chip = flops.chip(device)
    kernel = utils.attention_kernel(cfg, mesh)
    setting = Setting(
        platform=device.platform,
        devices=f"{mesh.size} x {device.device_kind}, {kernel} attention",
        batch_size=batch_size,
        config=families.write_configs(
            cfg.model, load_tokenizer("bytes"), families.model_type(cfg.model)
        )["config.json"],
        flops=batch_size * flops.per_sequence(cfg.model, batch),
        peak=chip.flops * mesh.size if chip else None,
    )
    return Side(
        steps,
        lambda: mesh.size * matmul_speed(device.platform, make_matmul),
        lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0),
        setting,
    )


def pytorch_side(cfg: Config, setting: Setting, compiled: bool) -> Side:
    """Build the same model and step with transformers and PyTorch."""
    import torch
    import transformers

    on_gpu = setting.platform == "gpu"
    device = "cuda" if on_gpu else "cpu"
    config = transformers.AutoConfig.for_model(**setting.config, use_cache=False)
    model = getattr(transformers, setting.config["architectures"][0])(config).to(device).train()
    if rank := cfg.model.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    trained = [w for w in model.parameters() if w.requires_grad]
    groups: list[dict] = [
        {"params": [w for w in trained if w.ndim > 1]},
        {"params": [w for w in trained if w.ndim == 1], "weight_decay": 0},
    ]
    learning_rate = cfg.optim.lr / cfg.optim.warmup_steps
    betas = cfg.optim.beta1, cfg.optim.beta2
    optimizer = torch.optim.AdamW(
        groups, learning_rate, betas, weight_decay=cfg.optim.weight_decay, fused=True
    )
    ids = random_ids(cfg, setting.batch_size)
    sources, tokens, targets = torch.tensor(ids, device=device).long()

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            if cfg.model.encoder_layers:
                return model(sources, decoder_input_ids=tokens, labels=targets).loss
            return model(tokens, labels=targets, shift_labels=targets).loss

    forward = torch.compile(loss) if compiled else loss

    def steps(count: int) -> None:
        for _ in range(count):
            forward().backward()
            torch.nn.utils.clip_grad_norm_(trained, cfg.optim.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()

    def make_matmul(size: int) -> Callable[[], object]:
        x = torch.ones(size, size, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
        return lambda: (x @ x)[0, 0].item()

    return Side(
        steps,
        lambda: matmul_speed(setting.platform, make_matmul),
        lambda: torch.cuda.max_memory_allocated() if on_gpu else 0,
    )


def serve(pipe: Connection, make: Callable[..., Side], *arguments: Any) -> None:
    """Run one side in its own process, and answer each step count with the seconds per step.

    A count of 0 ends the process. The answer to it is the peak memory and a bare matmul's FLOP/s.
    """
    side = make(*arguments)
    side.steps(2)  # These steps compile and warm up.
    pipe.send(side.setting)
    while count := pipe.recv():
        pipe.send(seconds(lambda: side.steps(count)) / count)
    memory = side.device_bytes() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send((memory, side.matmul()))


def start(*arguments: Any) -> tuple[Connection, Setting]:
    """Start a process that runs `serve`, and wait until it has warmed up."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(theirs, *arguments)).start()
    theirs.close()  # Otherwise we would wait forever for a process that has failed.
    return ours, ours.recv()


def compare(cfg: Config, rounds: int, compiled: bool) -> None:
    """Time all sides, and print a table with a row for each side."""
    pipes = {}
    pipes["plaintrain"], setting = start(plaintrain_side, cfg)
    if setting.platform != "tpu":
        pipes["PyTorch, eager"], _ = start(pytorch_side, cfg, setting, False)
        if compiled:
            pipes["`torch.compile`"], _ = start(pytorch_side, cfg, setting, True)

    def ask(count: int) -> list[Any]:
        answers = []
        for pipe in pipes.values():
            pipe.send(count)
            answers.append(pipe.recv())
        return answers

    steps_per_round = 1 if setting.platform == "cpu" else 20
    times = np.array([ask(steps_per_round) for _ in range(rounds)]).T
    totals = ask(0)
    peak = setting.peak or max(matmul for _, matmul in totals)
    batch_size = setting.batch_size
    print(f"\n{cfg.preset}: {batch_size} sequences of {cfg.seq_len} tokens on {setting.devices}\n")
    print("| side | seconds/step | tokens/s | GFLOP/s | bare matmul | MFU | peak GiB | ratio |")
    print("|---" * 8 + "|")
    for name, step_times, (memory, matmul) in zip(pipes, times, totals, strict=True):
        step_time = statistics.median(step_times)
        low, ratio, high = statistics.quantiles(step_times / times[0])
        speed = setting.flops / step_time
        print(
            f"| {name} | {step_time:.3g} | {batch_size * cfg.seq_len / step_time:,.0f}"
            f" | {speed / 1e9:,.0f} | {matmul / 1e9:,.0f} | {speed / peak:.0%}"
            f" | {memory / 2**30:.2f} | {ratio:.2f}x ({low:.2f} to {high:.2f}) |",
            flush=True,
        )
    if not setting.peak:
        print("\nThe device's peak is not known, so MFU is relative to the fastest bare matmul.")


def main(
    presets: tuple[str, ...] = ("bart_base", "gpt2_small"),
    rounds: int = 12,
    compiled: bool = True,
    lora: str | None = None,
) -> None:
    """Print each side's median step time, and plaintrain's speedup as a median and quartiles.

    Args:
        presets: Text presets that set their own vocabulary size.
        rounds: How many times each side is timed.
        compiled: Also time torch.compile, which on a CPU needs a C++ compiler.
        lora: Instead of the presets, time LoRA of rank 16 on a model with the shapes of this one.
    """
    if lora:
        net = replace(PRESETS["finetune"].model, lora_rank=16, dropout=0.0)
        return compare(replace(PRESETS["finetune"], init=lora, model=net), rounds, compiled)
    for preset in presets:
        compare(PRESETS[preset], rounds, compiled)


if __name__ == "__main__":
    tyro.cli(main)
