"""What a model in training generates for a few held-out rows, beside the truth."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

import data
import generate
import utils
from model import Batch, Params
from plaintrain.inputs import clips
from plaintrain.inputs.tokenizer import encode, with_markup
from plaintrain.runs.setup import Run

_BEAMS, _MOST_TOKENS = 3, 64
_LONGEST_PROMPT = 8192  # Past it, the beams' cache could outgrow the training step.


def _prompt_and_truth(row: Batch, run: Run) -> tuple[list[int], list[int]] | None:
    """From the row's longest document that ends in text to predict, if it has one."""
    for segment in 1 + np.argsort(-np.bincount(row.segments)[1:], kind="stable"):
        inside = row.segments == segment
        targets, scored = row.targets[inside], row.weights[inside] > 0
        if row.source is not None:
            source = row.source.tokens[row.source.segments == segment]
            return source[run.cfg.model.image_tokens :].tolist(), targets[scored].tolist()
        start = int(max(np.flatnonzero(~scored), default=-1)) + 1
        if len(codes := np.flatnonzero(targets >= run.cfg.model.vocab_size)):
            start = max(start, codes[-1] + 1 + len(encode(run.text.tokenizer, clips.CLOSING)))
            if start + 1 >= len(targets):  # It has no caption.
                continue
        elif not start and not run.text.paired:
            start = min(len(targets) // 2, _MOST_TOKENS)  # Plain text is its own prompt.
        if start < min(len(targets), _LONGEST_PROMPT):
            return row.tokens[inside][: start + 1].tolist(), targets[start:].tolist()
    return None


def predict(run: Run, mesh: Mesh, params: Params) -> list[dict[str, Any]]:
    """The same rows each time, from all over the held-out set. All hosts call this together."""
    count = min(run.cfg.predictions, run.eval_rows.count)
    found = []
    for index in (run.eval_rows.count * n // count for n in range(count)):
        if pair := _prompt_and_truth(row := data.eval_row(run.eval_rows, index), run):
            found.append((index, row, *pair))
    if not found:
        return []
    indexes, rows, prompts, truths = zip(*found, strict=True)
    source, tokenizer = data.stack_rows(list(rows)).source, run.text.tokenizer

    decoding = generate.read_decoding(run.generation, tokenizer)
    most = min(2 * max(map(len, truths)), _MOST_TOKENS)
    decoding = replace(decoding, beams=_BEAMS, temperature=0, max_new_tokens=most)
    with utils.computing(run.cfg, mesh) as how:
        outputs = generate.generate_ids(
            params,
            run.cfg.model,
            decoding,
            prompts,
            pixels=source.pixels if source else None,
            dtype=how.dtype,
        )

    words, records = with_markup(tokenizer, mask=True), []
    pictures = getattr(run.text.held_out, "pictures", None)
    for index, prompt, truth, output in zip(indexes, prompts, truths, outputs, strict=True):
        before = [] if source else prompt
        records.append(
            ({"image": str(pictures[index])} if pictures else {})
            | {
                "input": generate.new_text(words, [], prompt),
                "truth": generate.new_text(words, before, truth),
                "prediction": generate.new_text(words, before, output),
            }
        )
    return records
