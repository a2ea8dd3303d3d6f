"""Generate predictions for a few validation examples, to show beside their targets in training."""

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

_BEAMS = 3
_MAX_TOKENS = 64
_LONGEST_PROMPT = 8192  # Past this, the beams' KV cache could need more memory than training does.


def _prompt_and_truth(
    sequence: Batch, cfg: Config, text: Prepared
) -> tuple[list[int], list[int]] | None:
    """Split a document of `sequence` into the ids of a prompt and of its true continuation.

    Take the longest document that ends in text to predict, or return None if there is none.
    """
    document_lengths = np.bincount(sequence.segments)[1:]  # Segment 0 is padding.
    for segment in 1 + np.argsort(-document_lengths, kind="stable"):
        inside = sequence.segments == segment
        targets = sequence.targets[inside]
        is_target = sequence.weights[inside] > 0
        if sequence.source is not None:
            source = sequence.source.tokens[sequence.source.segments == segment]
            return source[cfg.model.image_tokens :].tolist(), targets[is_target].tolist()
        start = int(max(np.flatnonzero(~is_target), default=-1)) + 1
        code_positions = np.flatnonzero(targets >= cfg.model.vocab_size)
        if len(code_positions):  # For a clip, predict the caption after its vision codes.
            start = max(start, code_positions[-1] + 1 + len(encode(text.tokenizer, clips.CLOSING)))
            if start + 1 >= len(targets):  # The clip has no caption.
                continue
        elif not start and not text.paired:
            start = min(len(targets) // 2, _MAX_TOKENS)  # Plain text uses its start as the prompt.
        if start < min(len(targets), _LONGEST_PROMPT):
            return sequence.tokens[inside][: start + 1].tolist(), targets[start:].tolist()
    return None


def predict(run: Run, cfg: Config, params: Params) -> list[dict[str, Any]]:
    """Return the input, the truth and the prediction for a few examples, the same on every call."""
    text = run.text
    count = min(cfg.predictions, run.eval_rows.count)
    examples = []
    for number in range(count):
        index = run.eval_rows.count * number // count
        sequence = data.eval_row(run.eval_rows, index)
        if pair := _prompt_and_truth(sequence, cfg, text):
            examples.append((index, sequence, *pair))
    if not examples:
        return []
    indexes, sequences, prompts, truths = zip(*examples, strict=True)
    source = data.stack_rows(list(sequences)).source
    decoding = replace(
        generate.read_decoding(run.generation, text.tokenizer),
        beams=_BEAMS,
        temperature=0,
        max_new_tokens=min(2 * max(map(len, truths)), _MAX_TOKENS),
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
        context = [] if source else prompt
        record = {"image": str(images[index])} if images else {}
        record["input"] = decode([], prompt)
        record["truth"] = decode(context, truth)
        record["prediction"] = decode(context, output)
        records.append(record)
    return records
