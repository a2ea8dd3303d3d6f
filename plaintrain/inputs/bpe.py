"""Train the tokenizer of --tokenizer bpe:SIZE on a sample of the data, without validation text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from plaintrain.hf import families
from plaintrain.inputs import cache, fields, readers, records, split
from plaintrain.inputs.files import File
from plaintrain.inputs.records import Example
from plaintrain.inputs.sources import Source
from plaintrain.inputs.tokenizer import Tokenizer, load_tokenizer, save_tokenizer, train_bpe
from plaintrain.settings import Config, UserError
from plaintrain.system import workers

_DEFAULT_SIZE = 8192
_LARGEST_SIZE = 2**21
_SAMPLE_CHARACTERS = 100_000_000  # The sample is held in memory.
_MOST_BYTES = 2**32  # Sample from about this many bytes of files, but always from several files.


def size(cfg: Config) -> int | None:
    """Return the vocabulary size to train, or None if --tokenizer names an existing tokenizer."""
    if not (match := re.fullmatch(r"bpe(?::(.*))?", cfg.tokenizer)):
        return None
    text = match[1] or str(_DEFAULT_SIZE)
    smallest = load_tokenizer("bytes").vocab_size
    if not re.fullmatch(r"\d{1,7}", text) or not smallest <= int(text) <= _LARGEST_SIZE:
        limits = f"{smallest} or more, and at most {_LARGEST_SIZE:,}"
        raise UserError(f"--tokenizer {cfg.tokenizer:.40} needs a size of {limits}: bpe:8192.")
    return int(text)


def _examples(cfg: Config, source: Source, file: File, stride: int = 1) -> Iterator[Example]:
    parser = records.parser_of(cfg, source)
    raw = islice(readers.raw_records(file, parser.reading("</s>")), 0, None, stride)
    for _, examples in readers.convert(file, raw, partial(parser.examples, remarks=Counter())):
        yield from examples
    cache.check_unchanged(cfg, {file: source.hashes[file]})


def _sample(cfg: Config, source: Source, characters: int) -> list[Example]:
    """Take records from all over each file, in shares by the files' sizes."""
    files = list(source.hashes)
    stride = min(sum(file.size for file in files) // _MOST_BYTES, len(files) // 4) + 1
    files = files[::stride]
    total = max(sum(file.size for file in files), 1)
    sample = []
    for file in files:
        room = characters * file.size / total
        for example in _examples(cfg, source, file, total // characters + 1):
            sample.append(example)
            room -= sum(map(len, example.texts)) + 20
            if room < 0:
                break
    return sample


def _without_validation(
    cfg: Config, source: Source, sample: list[Example], excluded: set[int]
) -> list[str]:
    """Add the keys that the source will hold out for validation to `excluded`.

    If the source holds out its end, that cuts a document in two. Return the part before the cut.
    """
    entries = records.index_of(sample)
    if source.kind not in records.STREAMS:
        entries = split.with_large_groups_split(entries, cfg.eval_fraction)
    numbers = split.choose(entries, source.kind, cfg.eval_fraction)
    if numbers is not None:
        excluded.update(entries["key"][numbers].tolist())
        return []
    # That end is measured in tokens, so twice its share of the characters is left out.
    ends = entries["size"].cumsum(dtype=np.int64)
    cut = int(ends[-1] * max(1 - 2 * cfg.eval_fraction, 0.25))
    first = min(int(ends.searchsorted(cut, "right")), len(ends) - 1)
    excluded.update(entries["key"][first:].tolist())
    return ["".join(sample[first].texts)[: cut - ends[first]]]


def _train(
    cfg: Config,
    drawing: Sequence[Source],
    sources: Sequence[Source],
    given: Sequence[Source],
    folder: Path,
) -> None:
    samples = {
        source: _sample(cfg, source, _SAMPLE_CHARACTERS // len(sources)) for source in sources
    }
    excluded = set[int]()
    texts = []
    for source in drawing:
        if samples[source]:
            texts += _without_validation(cfg, source, samples[source], excluded)
    examples = [example for sample in samples.values() for example in sample]
    validation_keys = {
        e.content or e.key for s in given for file in s.hashes for e in _examples(cfg, s, file)
    }
    if any((example.content or example.key) not in validation_keys for example in examples):
        excluded |= validation_keys  # Otherwise there is nothing else to learn from.
    for example in examples:
        if example.key not in excluded and example.content not in excluded:
            texts += [part for text in example.texts for part in fields.cut(text)]
    with workers.threads(1) as thread:  # The trainer does not notice Ctrl-C.
        trained = thread.submit(train_bpe, texts, size(cfg) or 0, qwen=_is_qwen(cfg))
        save_tokenizer(trained.result(), folder)


def _is_qwen(cfg: Config) -> bool:
    return families.model_type(cfg.model) == "qwen2"


def trained(
    cfg: Config, sources: Sequence[Source], drawing: Sequence[Source], given: Sequence[Source]
) -> Tokenizer:
    """Return a tokenizer that is trained on `sources`, without any validation text.

    `given` are the validation sets that have their own files. `drawing` are the sources that hold
    out some of their own records instead.
    """
    digests = [[source.digest for source in each] for each in (sources, drawing, given)]
    name = f"bpe-{cache.digest(digests, cfg.eval_fraction, _is_qwen(cfg), size(cfg))}"
    folder = cache.cached(cfg, name, partial(_train, cfg, drawing, sources, given), share=True)
    return load_tokenizer(str(folder), for_decoder=not cfg.model.encoder_layers)
