"""Direct preference optimization (Rafailov et al. 2023), on text or on chat data.

    python examples/dpo.py --preset finetune --init MODEL --data preferences.jsonl --beta 0.1

Each record has a "chosen" and a "rejected" answer, as texts or as lists of messages. Its prompt is
in "prompt" or in --source-field, or else it is the common prefix of the two answers. The other
flags are train.py's. The reference model is the initial model.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import jax
import numpy as np

import data
import train
from config import Config
from model import Batch


def dpo(batch: Batch, policy: train.Predictions, reference: train.Predictions, beta: float) -> dict:
    """Return the DPO loss of each sequence, which holds both answers.

    The field "sign" is 1 on the chosen answer's tokens, and -1 on the rejected answer's.
    """
    rewards_BT = beta * (policy.log_probs - reference.log_probs) * batch.weights
    margin_B = (rewards_BT * batch.fields["sign"]).sum(-1)
    return {
        "objective": -jax.nn.log_sigmoid(margin_B),
        "reward_margin": margin_B,
        "reward_accuracy": margin_B > 0,
    }


def rows_of(cfg: Config, records: Any, tokenizer: Any) -> data.Rows:
    """Put the chosen answer first in each sequence, and the rejected answer second."""
    length = int((records.lengths - 1).sum(1).max())

    def build(index: int, _: np.random.Generator) -> Batch:
        ids, is_target = zip(*records[index], strict=True)
        inputs = data.pack([answer[:-1] for answer in ids], length, pad=0)
        targets = data.pack([answer[1:] for answer in ids], length, pad=0)
        loss_mask = data.pack([mask[1:] for mask in is_target], length, pad=0)
        return Batch(
            tokens=inputs.tokens,
            targets=targets.tokens,
            weights=np.float32(loss_mask.tokens),
            positions=inputs.positions,
            segments=inputs.segments,
            fields={"sign": np.where(inputs.segments == 1, 1, -1)},
        )

    return data.Rows(count=len(records), build=build)


def run(cfg: Config, beta: float = 0.1) -> train.State:
    """Train on the records of --data. Dropout is off, as it is in the reference model."""
    return train.train(
        replace(cfg, model=replace(cfg.model, dropout=0.0)),
        collator=train.Collator(rows_of, answers=["chosen", "rejected"]),
        loss=partial(dpo, beta=beta),
        frozen=True,
    )


if __name__ == "__main__":
    train.main(None, run, __doc__, beta=0.1)
