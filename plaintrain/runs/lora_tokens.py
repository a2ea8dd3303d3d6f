"""Choose the special tokens whose rows of the output head a LoRA run must train.

LoRA freezes the head, so it cannot teach a model to generate a token that the base never has, such
as the end of a chat turn. The rows of such untrained tokens lie very close to each other.
"""

import math

import numpy as np

import data
from plaintrain.hf import adapters
from plaintrain.nn import lora
from plaintrain.runs.run import Run

_NEAR = 0.05  # of a typical row's norm. SmolLM2's <|im_end|> is at 0.015, and once tuned at 0.15.


def special_targets(run: Run) -> list[int]:
    """Return a decoder's added tokens that are targets in a sample of the data."""
    tokenizer = run.text.tokenizer
    if not tokenizer.for_decoder:
        return []
    rows = run.train_rows
    sample = (data.eval_row(rows, n) for n in range(0, rows.count, math.ceil(rows.count / 64)))
    targets = {id for row in sample for id in row.targets[row.weights > 0].tolist()}
    if run.text.has_chats:
        targets.add(run.text.turn_end)
    return sorted(targets & tokenizer.backend.get_added_tokens_decoder().keys())


def untrained(run: Run) -> tuple[int, ...]:
    """Return the special targets that the base model has not learned to generate."""
    origin = run.origin
    ids = special_targets(run)
    if not (origin and origin.weights and ids):
        return ()
    adapter = adapters.read(origin.folder)
    if adapter and adapter.others:  # That adapter has trained its own tokens.
        return ()
    head_VD = origin.weights.head(lora.base(run.cfg.model))
    squares_V = np.einsum("vd,vd->v", head_VD, head_VD)
    distances_VN = squares_V[:, None] + squares_V[ids] - 2 * head_VD @ head_VD[ids].T
    neighbors_N = (distances_VN < _NEAR**2 * np.median(squares_V)).sum(0) - 1
    stop_ids = np.ravel(origin.generation.get("eos_token_id", ids))
    return tuple(
        id
        for id, neighbors in zip(ids, neighbors_N, strict=True)
        if neighbors > 0 or (id == run.text.turn_end and id not in stop_ids)
    )
