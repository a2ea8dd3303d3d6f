"""Time a training step beside transformers on PyTorch, eager and compiled, on a CPU, GPU or TPU.

    python -m benchmarks.speed
    python -m benchmarks.speed --lora HuggingFaceTB/SmolLM2-135M     # adapters, beside peft

All sides have the preset's model, dropout, clipping and AdamW, and the same full rows of random
ids: in float32 on a CPU, else in bf16. Each has a process of its own, so that its peak memory is
its own, and they take turns, so that a change in the machine's load touches all. On a GPU they
share the first card. On a TPU plaintrain runs alone, on all chips.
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
    """What plaintrain's process finds, and the others follow."""

    platform: str
    devices: str
    rows: int
    config: dict[str, Any]  # for transformers
    flops: float  # of a step
    peak: float | None  # the devices' FLOPs a second, by the data sheet


class Side(NamedTuple):
    """What a process can be asked for."""

    steps: Callable[[int], None]  # So many updates. It returns when they are done.
    matmul: Callable[[], float]  # the FLOPs a second of a bare product
    device_bytes: Callable[[], int]  # the peak so far; 0 on a CPU
    setting: Setting | None = None


def ids_for(cfg: Config, rows: int) -> np.ndarray:
    """Sources, inputs and targets: (3, rows, length)."""
    shape = 3, rows, cfg.seq_len
    return np.random.default_rng(0).integers(5, 30_000, shape, np.int32)


def matmul_speed(platform: str, product_of: Callable[[int], Callable[[], object]]) -> float:
    """The best of ten products of square matrices."""
    side = 2048 if platform == "cpu" else 16384
    product = product_of(side)
    return 2 * side**3 / min(seconds(product) for _ in range(10))


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def plaintrain_side(cfg: Config) -> Side:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The card is shared.
    import jax
    import jax.numpy as jnp

    import convert
    import train
    import utils
    from model import Batch, Source
    from plaintrain.hf import families
    from plaintrain.inputs.tokenizer import load_tokenizer
    from plaintrain.system import flops

    device = jax.devices()[0]
    if cfg.init:  # Only its shapes: both sides have random weights.
        net = convert.load_config(convert.find_model(cfg.init, weights=False), cfg.model)
        cfg = replace(cfg, model=net)
    mesh = utils.make_mesh(jax.devices() if device.platform == "tpu" else [device])
    rows = cfg.rows_on_cpu if device.platform == "cpu" else cfg.rows_per_accelerator * mesh.size
    sources, tokens, targets = ids_for(cfg, rows)
    places = {"segments": np.ones_like(tokens), "positions": np.ones_like(tokens).cumsum(1) - 1}
    source = Source(tokens=sources, **places) if cfg.model.encoder_layers else None
    weights = np.ones(tokens.shape, np.float32)
    batch = Batch(tokens=tokens, targets=targets, weights=weights, source=source, **places)
    batch = jax.device_put(batch, utils.row_sharding(mesh))
    cfg = memory.fitted(cfg, mesh, batch)
    state, train_step = train.init_state(cfg, mesh), train.make_train_step(cfg, mesh, 10_000)

    def steps(count: int) -> None:
        nonlocal state
        for _ in range(count):
            state, _ = train_step(state, batch)
        jax.block_until_ready(state)

    def product_of(side: int) -> Callable[[], object]:
        x = jnp.ones((side, side), "float32" if device.platform == "cpu" else "bfloat16")
        return lambda: (x @ x).block_until_ready()

    chip, kernel = flops.chip(device), utils.attention_kernel(cfg, mesh)
    setting = Setting(
        platform=device.platform,
        devices=f"{mesh.size} x {device.device_kind}, {kernel} attention",
        rows=rows,
        config=families.write_configs(
            cfg.model, load_tokenizer("bytes"), families.model_type(cfg.model)
        )["config.json"],
        flops=rows * flops.per_row(cfg.model, batch),
        peak=chip.flops * mesh.size if chip else None,
    )
    return Side(
        steps,
        lambda: mesh.size * matmul_speed(device.platform, product_of),
        lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0),
        setting,
    )


def pytorch_side(cfg: Config, setting: Setting, compiled: bool) -> Side:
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
    betas, decay = (cfg.optim.beta1, cfg.optim.beta2), cfg.optim.weight_decay
    rate = cfg.optim.lr / cfg.optim.warmup_steps
    optimizer = torch.optim.AdamW(groups, rate, betas, weight_decay=decay, fused=True)
    sources, tokens, targets = torch.tensor(ids_for(cfg, setting.rows), device=device).long()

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

    def product_of(side: int) -> Callable[[], object]:
        x = torch.ones(side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
        return lambda: (x @ x)[0, 0].item()

    return Side(
        steps,
        lambda: matmul_speed(setting.platform, product_of),
        lambda: torch.cuda.max_memory_allocated() if on_gpu else 0,
    )


def serve(pipe: Connection, make: Callable[..., Side], *arguments: Any) -> None:
    """Answer each number of steps with the seconds for one, and 0 with the memory and the limit."""
    side = make(*arguments)
    side.steps(2)  # These compile and warm up.
    pipe.send(side.setting)
    while count := pipe.recv():
        pipe.send(seconds(lambda: side.steps(count)) / count)
    memory = side.device_bytes() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send((memory, side.matmul()))


def start(*arguments: Any) -> tuple[Connection, Setting]:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(theirs, *arguments)).start()
    theirs.close()  # So that a process that fails ends the wait for it.
    return ours, ours.recv()


def compare(cfg: Config, rounds: int, compiled: bool) -> None:
    """Print a table of the sides."""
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

    times = np.array([ask(1 if setting.platform == "cpu" else 20) for _ in range(rounds)]).T
    totals = ask(0)
    peak = setting.peak or max(matmul for _, matmul in totals)
    print(f"\n{cfg.preset}: {setting.rows} rows of {cfg.seq_len} tokens on {setting.devices}\n")
    print("| side | seconds a step | tokens/s | GFLOP/s | bare product | MFU | peak GiB | ratio |")
    print("|---" * 8 + "|")
    for name, own, (memory, matmul) in zip(pipes, times, totals, strict=True):
        step, (low, ratio, high) = statistics.median(own), statistics.quantiles(own / times[0])
        speed = setting.flops / step
        print(
            f"| {name} | {step:.3g} | {setting.rows * cfg.seq_len / step:,.0f} | {speed / 1e9:,.0f}"
            f" | {matmul / 1e9:,.0f} | {speed / peak:.0%}"
            f" | {memory / 2**30:.2f} | {ratio:.2f}x ({low:.2f} to {high:.2f}) |",
            flush=True,
        )
    if not setting.peak:
        print("\nThe device's peak is not known, so MFU is of the fastest bare product.")


def main(
    presets: tuple[str, ...] = ("bart_base", "gpt2_small"),
    rounds: int = 12,
    compiled: bool = True,
    lora: str | None = None,
) -> None:
    """Print each side's median step, and plaintrain's ratio to it: the median and the quartiles.

    Args:
        presets: Text presets that have a vocabulary size of their own.
        rounds: Turns of each side.
        compiled: Also time torch.compile, which on a CPU needs a C++ compiler.
        lora: In place of the presets, fine-tune this model's shapes with adapters of rank 16.
    """
    if lora:
        net = replace(PRESETS["finetune"].model, lora_rank=16, dropout=0.0)
        return compare(replace(PRESETS["finetune"], init=lora, model=net), rounds, compiled)
    for preset in presets:
        compare(PRESETS[preset], rounds, compiled)


if __name__ == "__main__":
    tyro.cli(main)
