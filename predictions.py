"""What a model in training generates for a few held-out rows, beside the truth."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

import data
import generate
import utils
from examples import Examples
from model import Batch, Params
from run import Run
from tokenizer import with_markup

_BEAMS, _MOST_TOKENS = 3, 64


def _prompt_and_truth(row: Batch, run: Run) -> tuple[list[int], list[int]]:
    """From the row's longest document. Of a decoder's plain text, the first part is the prompt."""
    segment = 1 + np.bincount(row.segments)[1:].argmax()
    inside = row.segments == segment
    truth = row.targets[inside & (row.weights > 0)].tolist()
    if row.source is not None:
        source = row.source.tokens[row.source.segments == segment]
        return source[run.cfg.model.image_tokens :].tolist(), truth
    tokens = row.tokens[inside].tolist()
    skipped = 0 if isinstance(run.text.held_out, Examples) else min(len(truth) // 2, _MOST_TOKENS)
    truth = truth[skipped:]
    return tokens[: len(tokens) - len(truth) + 1], truth


def predict(run: Run, mesh: Mesh, params: Params) -> list[dict[str, Any]]:
    """The same rows each time, from all over the held-out set. All hosts call this together."""
    count = min(run.cfg.predictions, run.eval_rows.count)
    indexes = [run.eval_rows.count * n // count for n in range(count)]
    rows = [data.eval_row(run.eval_rows, index) for index in indexes]
    prompts, truths = zip(*(_prompt_and_truth(row, run) for row in rows), strict=True)
    source, tokenizer = data.stack_rows(rows).source, run.text.tokenizer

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
