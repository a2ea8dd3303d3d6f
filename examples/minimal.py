"""Pretrain a tiny BART on a text file, with nothing but data.py and train.py's step.

    python examples/minimal.py book.txt

Each paragraph is a document, and each byte a token. There is no run folder, token cache, validation
set or checkpoint, so this is the whole path from text to trained weights.
"""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import data
import train
import utils
from config import PRESETS
from plaintrain.inputs.tokenizer import Tokenizer, load_tokenizer


def read_corpus(path: str, tokenizer: Tokenizer) -> data.Corpus:
    """Tokenize the file, and flag where documents, sentences and words start, for the noise."""
    tokens, flags = [], []
    paragraphs = [text.split() for text in Path(path).read_text("utf-8-sig").split("\n\n")]
    for words in filter(None, paragraphs):
        tokens.append(tokenizer.bos)
        flags.append(data.DOCUMENT)
        for previous, word in zip(["", *words], words, strict=False):
            ids = tokenizer.backend.encode(f" {word}" if previous else word).ids
            starts = data.SENTENCE if previous.endswith((".", "!", "?")) else data.WORD
            tokens += ids
            flags += [starts] + [0] * (len(ids) - 1)
        tokens.append(tokenizer.eos)
        flags.append(0)
    whole = np.array([[0, len(tokens)]])
    return data.Corpus(np.array(tokens, np.int32), np.array(flags, np.uint8), whole, None)


def main(path: str, steps: int = 1000) -> train.State:
    """Train for `steps`, and return the final state."""
    tokenizer = load_tokenizer("bytes")
    cfg = PRESETS["bart_tiny"]
    cfg = replace(cfg, model=replace(cfg.model, vocab_size=tokenizer.vocab_size))
    mesh = utils.make_mesh()
    batch_size = 16 * mesh.size

    sequences = data.denoising_rows(read_corpus(path, tokenizer), tokenizer, cfg.noise, cfg.seq_len)
    batches = (data.train_batch(sequences, batch_size, cfg.seed, step) for step in range(steps))

    state = train.init_state(cfg, mesh)
    train_step = train.make_train_step(cfg, mesh, steps)
    for step, batch in enumerate(data.prefetch(batches, mesh), 1):
        state, metrics = train_step(state, batch)
        loss = float(metrics["loss"])
        if step in (1, steps) or step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}")
    return state


if __name__ == "__main__":
    main(sys.argv[1])
