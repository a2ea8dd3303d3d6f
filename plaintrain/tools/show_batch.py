"""--show-batch: print a step's sequences as text, with the file and line of each document.

A batch is a function of its step, so it is built again, from corpora that record what is read.
"""

import json
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import jax
import numpy as np

import checkpoint
import data
from plaintrain.inputs.split import Pool, Subset
from plaintrain.runs.run import Run
from plaintrain.settings import UserError
from plaintrain.system.console import say

# Each read of a corpus is recorded as its pool, the positions that were read, and their flags.
Reads = list[tuple[Pool, np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class _RecordingCorpus(data.Corpus):
    """A corpus that appends each of its reads to `reads`."""

    pool: Pool
    reads: Reads

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, flags = super().read(start, end)
        self.reads.append((self.pool, self.places(start, end), flags))
        return tokens, flags


def _recording(subset: Subset, reads: Reads) -> Subset:
    """Return `subset` with a corpus that records its reads."""
    pool = subset.pool
    corpus = pool.content if pool.is_stream else pool.content.corpus
    content = _RecordingCorpus(
        corpus.tokens, corpus.marks, corpus.stretches, corpus.documents, pool, reads
    )
    if not pool.is_stream:
        content = replace(pool.content, corpus=content)
    return replace(subset, pool=replace(pool, content=content))


@cache
def _places(shard: Path) -> list[str]:
    """Return the file number and the line or record of each document in a shard."""
    return json.loads((shard / "places.json").read_bytes())


def _origin(pool: Pool, position: int) -> str:
    """Return the file and the record that the token at `position` comes from."""
    if not pool.shards:
        starts = pool.content.tokens.starts
        file = starts.searchsorted(position, "right") - 1
        return f"{list(pool.source.hashes)[file]}, token {position - starts[file]:,}"
    document = pool.document_at(position)
    if pool.source.captions:
        return pool.source.captions[document].place
    shard = pool.ends.starts.searchsorted(document, "right") - 1
    folder, files = pool.shards[shard]
    file, place = _places(folder)[document - pool.ends.starts[shard]].split(" ", 1)
    return f"{files[int(file)]}, {place}"


def _origins(reads: Reads) -> list[str]:
    """Return the origin of each document of the sequence that was just built."""
    if not reads:
        return []
    pool, positions, flags = reads[-1]
    if not pool.is_stream:  # An encoder-decoder reads each example twice.
        firsts = {pool.document_at(positions[0]): positions[0] for _, positions, _ in reads}
        return [_origin(pool, position) for position in firsts.values()]
    is_start = flags == data.DOCUMENT
    is_text = ~is_start & ~np.append(is_start[1:], False)  # neither a BOS nor an EOS
    _, first_tokens = np.unique(is_start.cumsum()[is_text], return_index=True)
    return [_origin(pool, position) for position in positions[is_text][first_tokens]]


def _decode_line(run: Run, ids: np.ndarray, is_target: np.ndarray) -> str:
    """Decode `ids` into one line, with the targets between « and »."""
    decode = partial(run.text.tokenizer.backend.decode, skip_special_tokens=False)
    first_code = run.cfg.model.vocab_size
    text = ""
    pairs = zip(ids.tolist(), is_target, strict=True)
    for (are_targets, are_codes), group in groupby(pairs, lambda x: (x[1], x[0] >= first_code)):
        part_ids = [id for id, _ in group]
        part = f"[vision codes: {len(part_ids):,}]" if are_codes else decode(part_ids)
        text += f"«{part}»" if are_targets else part
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _first_step(run: Run) -> int:
    """Return the first step whose batch comes from the current data and split."""
    before = max(run.first_step, run.data_start)
    if run.latest_checkpoint:
        header = checkpoint.header(run.out / "checkpoints" / str(run.latest_checkpoint))
        counters = header["progress"]
        is_same = run.split.is_named(counters.get("split"))
        before = max(before, counters.get("split_since", 0) if is_same else run.latest_checkpoint)
    return before + 1


def show(run: Run, step: int) -> None:
    """Print the batch of `step` as text."""
    first = _first_step(run)
    if not first <= step <= run.steps:
        earlier = ""
        if 0 < step < first:
            earlier = f" Earlier steps were those of {run.cfg.branch or 'an earlier release'}."
        raise UserError(
            f"--show-batch is {step:,}; give one of its steps, {first:,} to {run.steps:,}.{earlier}"
        )
    reads: Reads = []
    training = [_recording(subset, reads) for subset in run.text.split.training]
    rows, _ = replace(run.text, split=run.text.split._replace(training=training)).rows(run.cfg)

    say(f"Step {step:,} of {run.out}. The targets are between « and ».")
    if step > run.latest_checkpoint:
        say("The run has no checkpoint from this step on, so it may not have trained on it yet.")
    for number in range(run.batch_size):
        reads.clear()
        batch = data.train_batch(
            rows, run.batch_size, run.cfg.seed, step - 1 - run.data_start, only=[number]
        )
        sequence = jax.tree.map(lambda x: x[0], batch)
        origins = _origins(reads)
        for index, segment in enumerate(np.unique(sequence.segments[sequence.segments > 0])):
            # --pack may cut the last document of a sequence in two.
            origin = f": {origins[min(index, len(origins) - 1)]}" if origins else ""
            say(f"\nsequence {number + 1}, document {index + 1}{origin}")
            inside = sequence.segments == segment
            ids = sequence.targets[inside]
            is_target = sequence.weights[inside] > 0
            if sequence.source:
                source = sequence.source.tokens[sequence.source.segments == segment]
                source = source[run.cfg.model.image_tokens :]
                say(f"  source  {_decode_line(run, source, source < 0)}")
                say(f"  target  {_decode_line(run, ids, is_target)}")
            else:
                ids = np.append(sequence.tokens[inside][0], ids)
                say(f"  text    {_decode_line(run, ids, np.append(False, is_target))}")
