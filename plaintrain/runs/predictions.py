"""Generate for a few validation examples, to show beside their targets during training."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import data
import generate
import utils
from model import Batch
from plaintrain.inputs import clips
from plaintrain.inputs.prepared import Prepared
from plaintrain.inputs.tokenizer import encode, with_markup
from plaintrain.runs.run import Run
from plaintrain.settings import Config
from plaintrain.trees import Params

_BEAMS, _MOST_TOKENS = 3, 64
_LONGEST_PROMPT = 8192  # Past it, the beams' cache could outgrow the training step.


def _prompt_and_truth(
    row: Batch, cfg: Config, text: Prepared
) -> tuple[list[int], list[int]] | None:
    """From the row's longest document that ends in text to predict, if it has one."""
    for segment in 1 + np.argsort(-np.bincount(row.segments)[1:], kind="stable"):
        inside = row.segments == segment
        targets, scored = row.targets[inside], row.weights[inside] > 0
        if row.source is not None:
            source = row.source.tokens[row.source.segments == segment]
            return source[cfg.model.image_tokens :].tolist(), targets[scored].tolist()
        start = int(max(np.flatnonzero(~scored), default=-1)) + 1
        if len(codes := np.flatnonzero(targets >= cfg.model.vocab_size)):
            start = max(start, codes[-1] + 1 + len(encode(text.tokenizer, clips.CLOSING)))
            if start + 1 >= len(targets):  # It has no caption.
                continue
        elif not start and not text.paired:
            start = min(len(targets) // 2, _MOST_TOKENS)  # Plain text is its own prompt.
        if start < min(len(targets), _LONGEST_PROMPT):
            return row.tokens[inside][: start + 1].tolist(), targets[start:].tolist()
    return None


def predict(run: Run, cfg: Config, params: Params) -> list[dict[str, Any]]:
    """Return the input, the truth and the prediction of the same few examples each time."""
    text = run.text
    count = min(cfg.predictions, run.eval_rows.count)
    examples = []
    for number in range(count):
        index = run.eval_rows.count * number // count
        row = data.eval_row(run.eval_rows, index)
        if pair := _prompt_and_truth(row, cfg, text):
            examples.append((index, row, *pair))
    if not examples:
        return []
    indexes, rows, prompts, truths = zip(*examples, strict=True)
    source = data.stack_rows(list(rows)).source
    decoding = replace(
        generate.read_decoding(run.generation, text.tokenizer),
        beams=_BEAMS,
        temperature=0,
        max_new_tokens=min(2 * max(map(len, truths)), _MOST_TOKENS),
    )
    with utils.matmul_precision(cfg, run.mesh):
        outputs = generate.generate_ids(
            params,
            cfg.model,
            decoding,
            prompts,
            pixels=source.pixels if source else None,
            dtype=utils.compute(cfg, run.mesh).dtype,
        )

    decode = partial(generate.new_text, with_markup(text.tokenizer, mask=True))
    images = getattr(text.held_out, "images", None)
    records = []
    for index, prompt, truth, output in zip(indexes, prompts, truths, outputs, strict=True):
        before = [] if source else prompt
        record = {"image": str(images[index])} if images else {}
        record["input"] = decode([], prompt)
        record["truth"] = decode(before, truth)
        record["prediction"] = decode(before, output)
        records.append(record)
    return records
