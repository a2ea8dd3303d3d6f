"""T5's span corruption objective (Raffel et al. 2020), as a collator. The flags are train.py's.

    python examples/span_corruption.py --preset bart_tiny --data texts/

A sentinel replaces each masked span of the source. The target lists each sentinel and its span:

    source  The <extra_id_0> on the <extra_id_1>.
    target  <extra_id_0> cat sat <extra_id_1> mat
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import data
import train
from config import Config, UserError
from model import Batch

MASK_RATE = 0.15
MEAN_SPAN = 3
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


def random_lengths(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random lengths of 1 or more, which add up to `total`."""
    cuts = np.sort(rng.permutation(total - 1)[: count - 1]) + 1
    return np.diff([0, *cuts, total])


def corrupted(ids: list[int], sentinels: list[int], rng: np.random.Generator) -> tuple[list, list]:
    """Return the source and the target of a document, in which kept and masked spans alternate."""
    if len(ids) < 2:
        return ids, []
    masked = max(round(MASK_RATE * len(ids)), 1)
    spans = min(max(round(masked / MEAN_SPAN), 1), len(sentinels))
    kept_lengths = random_lengths(len(ids) - masked + 1, spans + 1, rng)[:-1]
    lengths = np.stack([kept_lengths, random_lengths(masked, spans, rng)], axis=1)
    *stretches, rest = (part.tolist() for part in np.split(np.array(ids), lengths.cumsum()))
    source = []
    target = []
    for sentinel, kept, span in zip(sentinels, stretches[::2], stretches[1::2], strict=False):
        source += [*kept, sentinel]
        target += [sentinel, *span]
    return source + rest, target


def span_corruption(cfg: Config, corpus: Any, tokenizer: Any) -> data.Rows:
    """Corrupt the targets of BART's sequences, which already hold packed documents."""
    if tokenizer.for_decoder or not isinstance(corpus, data.Corpus):
        raise UserError("this example is for an encoder-decoder on plain text.")
    packed = data.denoising_rows(corpus, tokenizer, cfg.noise, cfg.seq_len)
    sentinels = list(map(tokenizer.backend.token_to_id, SENTINELS))

    def build(index: int, rng: np.random.Generator) -> Batch:
        clean = packed.build(index, rng)
        documents = [clean.targets[clean.segments == n + 1] for n in range(clean.segments.max())]
        pairs = [corrupted(ids[1:-1].tolist(), sentinels, rng) for ids in documents]
        sources = [[tokenizer.bos, *source, tokenizer.eos] for source, _ in pairs]
        targets = [[tokenizer.bos, *target, tokenizer.eos] for _, target in pairs]
        return data.pack_pairs(sources, targets, cfg.seq_len, tokenizer)

    return data.Rows(count=packed.count, build=build)


def run(cfg: Config) -> train.State:
    """Train a new encoder-decoder, whose vocabulary includes the sentinels."""
    cfg = replace(cfg, model=replace(cfg.model, vocab_size=0))
    return train.train(cfg, collator=train.Collator(span_corruption, special_tokens=SENTINELS))


if __name__ == "__main__":
    train.main(None, run, __doc__)
