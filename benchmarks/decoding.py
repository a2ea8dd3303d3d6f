"""Time generation against transformers on PyTorch, in one process, with equal weights and prompts.

python -m benchmarks.decoding
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

import convert
import generate

_NEW_TOKENS = 32
_REPEATS = 3
_TEXT = "The river runs through the old town and reaches the sea a few miles to the north of {}"
_PLACES = ("it", "us", "them", "here", "there", "London", "Paris", "Rome")
_MODELS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "facebook/bart-base": transformers.AutoModelForSeq2SeqLM,
}


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that `call` takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compare(ours: generate.Model, theirs: Any, prompts: list[list[int]], beams: int) -> str:
    """Return a line of results. The two sides take turns, and generate equally many tokens."""
    lengths: Any = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    decoding = replace(ours.decoding, beams=beams, **lengths)
    ids = torch.tensor(prompts)
    calls = (
        lambda: generate.generate_ids(ours.params, ours.cfg, decoding, prompts),
        lambda: theirs.generate(
            ids, attention_mask=torch.ones_like(ids), num_beams=beams, **lengths
        ),
    )
    (first_call, our_ids), (_, their_ids) = map(timed, calls)
    rounds = [[timed(call)[0] for call in calls] for _ in range(_REPEATS)]
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    tokens = len(prompts) * _NEW_TOKENS
    same = our_ids == their_ids[:, -_NEW_TOKENS:].tolist()
    return (
        f"{tokens / our_time:.1f} tokens/s against {tokens / their_time:.1f}, "
        f"{their_time / our_time:.2f}x; compiling {first_call - our_time:.1f} s; "
        f"same tokens: {same}"
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    for name, model_class in _MODELS.items():
        folder = convert.find_model(name)
        ours = generate.load(name)
        theirs = model_class.from_pretrained(folder).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompts = tokenizer([_TEXT.format(place) for place in _PLACES]).input_ids
        for count, beams in (1, 1), (8, 1), (1, 4), (8, 4):
            result = compare(ours, theirs, prompts[:count], beams)
            print(f"{name}, {count} prompts, {beams} beams: {result}", flush=True)


if __name__ == "__main__":
    main()
