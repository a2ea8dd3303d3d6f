"""Distillation (Hinton et al. 2015): a student learns a teacher's distribution for each token.

    python examples/distil.py --preset gpt_tiny --data texts/ --teacher runs/large

--teacher is any model that --init takes, and the student uses its tokenizer. --share (default 0.5)
is the weight of the distillation loss, and the cross-entropy on the data gets the rest.
--temperature (default 1) softens both models' distributions. The other flags are train.py's.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
from jax import Array

import train
from config import Config, UserError
from model import Batch


def distil(
    batch: Batch,
    student: train.Predictions,
    teacher: train.Predictions,
    share: float,
    temperature: float,
) -> dict[str, Array]:
    """Return each token's loss: a mix of the KL divergence from the teacher and cross-entropy."""

    def divergence(ours_V: Array, theirs_V: Array) -> Array:
        ours_V, theirs_V = (jax.nn.log_softmax(x / temperature) for x in (ours_V, theirs_V))
        return jnp.exp(theirs_V) @ (theirs_V - ours_V)

    divergence_BT = student.each_token(divergence, teacher)
    # The squared temperature keeps the gradient about the same size at any temperature.
    objective_BT = share * temperature**2 * divergence_BT - (1 - share) * student.log_probs
    return {
        "objective": objective_BT,
        "divergence": divergence_BT,
        "teacher_loss": -teacher.log_probs,
    }


def run(cfg: Config, teacher: str | None, share: float, temperature: float) -> train.State:
    """Train the student on the same sequences that train.py would use."""
    if not (teacher and 0 <= share <= 1 and temperature > 0):
        raise UserError("give a --teacher, a --share from 0 to 1, and a --temperature above 0.")
    loss = partial(distil, share=share, temperature=temperature)
    return train.train(cfg, loss=loss, frozen=teacher)


if __name__ == "__main__":
    train.main(None, run, __doc__, teacher=None, share=0.5, temperature=1.0)
