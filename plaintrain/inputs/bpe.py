"""--tokenizer bpe:SIZE: one that is trained on a sample of the data, and on no held-out text.

The held-out documents of a run are drawn by their tokens, which do not exist yet. So the same draw
is first made among the sample's texts, and the run then holds out only what was kept aside here.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from plaintrain.hf import families
from plaintrain.inputs import cache, chats, clips, held_out, parsers, readers, text
from plaintrain.inputs.held_out import Past, Pool
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.tokenizer import Tokenizer, load_tokenizer, save_tokenizer, train_bpe
from plaintrain.settings import Config, UserError
from plaintrain.system import storage, workers
from plaintrain.system.console import silenced

_SIZE, _LARGEST = 8192, 2**21
_CHARACTERS = 100_000_000  # of the sample, which is held in memory
_EACH = 4  # characters that count as a token
_EOS = "</s>"


def size(cfg: Config) -> int | None:
    """None if --tokenizer names one that exists already."""
    if not (match := re.fullmatch(r"bpe(?::(.*))?", cfg.tokenizer)):
        return None
    size, least = match[1] or str(_SIZE), load_tokenizer("bytes").vocab_size
    if not re.fullmatch(r"\d{1,7}", size) or not least <= int(size) <= _LARGEST:
        limits = f"{least} or more, and at most {_LARGEST:,}"
        raise UserError(f"--tokenizer {cfg.tokenizer:.40} needs a size of {limits}: bpe:8192.")
    return int(size)


def _is_qwen(cfg: Config) -> bool:
    return families.model_type(cfg.model) == "qwen2"


class _Sample(NamedTuple):
    records: list[Any]
    pool: Pool  # of their texts
    is_whole: bool


def key_of(content: str) -> int:
    """What a text is known by before it has tokens."""
    return xxh3_64_intdigest(content.encode(errors="surrogatepass"))


def _sample(cfg: Config, found: Found, characters: int) -> _Sample:
    """The start of each part of each file, in shares by size. Of remote files, only four."""
    kind, records = found.kind, list(found.records)
    far = [file for file in found.files if not isinstance(file, Path)]
    files = [file for file in found.files if isinstance(file, Path)] + far[:: len(far) // 4 + 1]
    total, is_whole = max(sum(file.stat().st_size for file in files), 1), len(far) < 4
    with cache.unchanged(cfg, {file: found.hashes[file] for file in files}):
        for file in files:
            reading = kind.reading(cfg, _EOS)
            for span in readers.spans_of(reading, file):
                share = characters * span.share * file.stat().st_size / total
                with readers.naming_lines(kind.records, cfg, reading, span):
                    for record in kind.records(cfg, reading, [span]):
                        records.append(record)
                        if (share := share - len(kind.contents(record)[1]) - 20) < 0:
                            is_whole = False
                            break

    keys, groups, sizes = np.zeros((3, len(records)), np.uint64)
    for number, (_, own, group) in enumerate(map(kind.contents, records)):
        keys[number], groups[number], sizes[number] = (
            key_of(own),
            key_of(group),
            len(own) // _EACH + 2,
        )
    if kind.PAIRED:
        return _Sample(records, Pool(None, keys, groups=groups), is_whole)
    ends, by_end = sizes.cumsum().astype(int), None if kind is text else False
    return _Sample(records, Pool(range(int(sizes.sum())), keys, ends, by_end=by_end), is_whole)


class _Aside(NamedTuple):
    """What is not learned from."""

    records: list[Any]
    keys: np.ndarray  # of their texts
    head: str | None = None  # where the end of a document is among them, the rest of it


def _aside(cfg: Config, found: Found, sample: _Sample) -> _Aside:
    # The sample stands for a larger corpus, and some conversations will not fit a row.
    fraction = cfg.eval_fraction * (4 if found.kind is chats else 1)
    fraction = min(fraction if sample.is_whole else max(fraction, 0.05), 0.5)
    _, part = held_out.draw(sample.pool, fraction, Past())
    ((numbers, keys),) = part.blocks()
    first, *records = (sample.records[number] for number in numbers)
    if part.span is None:
        return _Aside([first, *records], keys)
    if found.kind is clips:
        return _Aside([first], keys, "")
    cut = max(len(first) - _EACH * int(sample.pool.ends[numbers[0]] - part.span[0]), 0)
    cut = space if (space := first.rfind(" ", max(cut - 30, 0), cut + 1)) > 0 else cut
    return _Aside([first[cut:], *records], keys, first[:cut])


def _left_to_hold_out(cfg: Config, found: Found, aside: _Aside, tokenizer: Tokenizer) -> list[Any]:
    """The keys of its tokens, or how many those are."""
    few = Found(found.kind, [], "aside", records=aside.records)
    with tempfile.TemporaryDirectory() as scratch, silenced():
        pool = found.kind.open(replace(cfg, cache_dir=scratch, seq_len=2**30), few, tokenizer)
        if aside.head is None:
            return [held_out.keys_of([held_out.Part(pool)]).tolist(), 0]
        share = cfg.eval_fraction if found.kind is clips else 1
        return [[], max(int(share * len(pool.content)) - 2, 2)]


def _write(
    cfg: Config,
    sources: Sequence[Found],
    draws: Sequence[bool],
    given: Sequence[Found],
    folder: Path,
) -> None:
    samples = [_sample(cfg, found, _CHARACTERS // len(sources)) for found in sources]
    asides = {
        number: _aside(cfg, sources[number], sample)
        for number, sample in enumerate(samples)
        if draws[number] and sample.records
    }
    barred = {key for aside in asides.values() for key in aside.keys.tolist()}
    theirs = set[int]()
    for found in given:
        parts = list(map(readers.Span, found.files))
        records = found.records or found.kind.records(cfg, found.kind.reading(cfg, _EOS), parts)
        theirs |= {key_of(found.kind.contents(record)[1]) for record in records}
    if not all(theirs.issuperset(sample.pool.keys.tolist()) for sample in samples):
        barred |= theirs  # Else there is nothing else to train on.

    def texts() -> Iterator[str]:
        for found, sample in zip(sources, samples, strict=True):
            for record, key in zip(sample.records, sample.pool.keys.tolist(), strict=True):
                for whole in found.kind.contents(record)[0] if key not in barred else ():
                    yield from parsers.cut(whole)
        yield from filter(None, (aside.head for aside in asides.values()))

    with workers.threads(1) as thread:  # The trainer heeds no signal.
        trained = thread.submit(train_bpe, texts(), size(cfg) or 0, qwen=_is_qwen(cfg))
        save_tokenizer(trained.result(), folder)
    tokenizer = load_tokenizer(str(folder), for_decoder=not cfg.model.encoder_layers)
    left: list[Any] = [[[], 0]] * len(sources)
    for number, aside in asides.items():
        with suppress(UserError):  # The whole source will have the same fault, and name it.
            left[number] = _left_to_hold_out(cfg, sources[number], aside, tokenizer)
    storage.write(folder / "aside.json", json.dumps(left))


def trained(
    cfg: Config, sources: Sequence[Found], draws: Sequence[bool], given: Sequence[Found]
) -> tuple[Tokenizer, list[Past]]:
    """On `sources`, but on nothing `given` to hold out, nor on what one that `draws` may draw."""
    digests = [[found.digest for found in each] for each in (sources, given)]
    settings = cfg.eval_fraction, cfg.control_tokens, cfg.model.encoder_layers > 0, _is_qwen(cfg)
    name = f"bpe-{cache.digest(digests, draws, settings, size(cfg))}"
    folder = cache.cached(cfg, name, lambda to: _write(cfg, sources, draws, given, to), share=True)
    pasts = [
        Past(np.array(keys, np.uint64), only_kept=True, end=end)
        for keys, end in json.loads((folder / "aside.json").read_bytes())
    ]
    return load_tokenizer(str(folder), for_decoder=not cfg.model.encoder_layers), pasts
