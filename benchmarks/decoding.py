"""Time generation beside transformers on PyTorch, on the same weights and prompts, in one process.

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

_NEW_TOKENS, _REPEATS = 32, 3
_TEXT = "The river runs through the old town and reaches the sea a few miles to the north of {}"
_PLACES = ("it", "us", "them", "here", "there", "London", "Paris", "Rome")
_MODELS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "facebook/bart-base": transformers.AutoModelForSeq2SeqLM,
}


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compare(ours: generate.Model, theirs: Any, prompts: list[list[int]], beams: int) -> str:
    """Both sides make exactly the same number of tokens, and take turns."""
    lengths: Any = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    decoding, ids = replace(ours.decoding, beams=beams, **lengths), torch.tensor(prompts)
    calls = (
        lambda: generate.generate_ids(ours.params, ours.cfg, decoding, prompts),
        lambda: theirs.generate(ids, attention_mask=ids * 0 + 1, num_beams=beams, **lengths),
    )
    (first, our_ids), (_, their_ids) = map(timed, calls)
    rounds = [[timed(call)[0] for call in calls] for _ in range(_REPEATS)]
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    tokens = len(prompts) * _NEW_TOKENS
    same = our_ids == their_ids[:, -_NEW_TOKENS:].tolist()
    return (
        f"{tokens / our_time:.1f} tokens/s beside {tokens / their_time:.1f}, "
        f"{their_time / our_time:.2f}x; compiling {first - our_time:.1f} s; same tokens: {same}"
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    for name, kind in _MODELS.items():
        folder = convert.find_model(name)
        ours, theirs = generate.load(name), kind.from_pretrained(folder).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompts = tokenizer([_TEXT.format(place) for place in _PLACES]).input_ids
        for count, beams in (1, 1), (8, 1), (1, 4), (8, 4):
            result = compare(ours, theirs, prompts[:count], beams)
            print(f"{name}, {count} prompts, {beams} beams: {result}", flush=True)


if __name__ == "__main__":
    main()
