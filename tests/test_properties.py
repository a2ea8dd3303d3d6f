"""What holds for any corpus, row length, batch size and number of hosts, on seeded random cases."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.random import default_rng

import data
from helpers import BYTES, open_store, store_of, texts_of, write_jsonl
from plaintrain.settings import Config, NoiseConfig
from prepare import prepare

SEEDS = pytest.mark.parametrize("seed", range(40))


def random_case(seed):
    """The documents, and a row length near which many of them end."""
    rng = default_rng(seed)
    seq_len = int(rng.integers(4, 80))
    lengths = rng.choice([1, 2, seq_len - 3, seq_len - 2, seq_len - 1, seq_len, 5 * seq_len], 30)
    lengths = np.where(rng.random(30) < 0.5, lengths, rng.integers(1, 2 * seq_len, 30))
    letters = list("aaaaB  ..\n川。é")
    return ["".join(rng.choice(letters, n)) for n in lengths[: rng.integers(2, 30)]], seq_len


def targets(rows):
    built = data.stack_rows([rows.build(index, default_rng(index)) for index in range(rows.count)])
    return built.targets[built.weights > 0].tolist()


@SEEDS
def test_the_split_and_the_packing_lose_and_repeat_no_token(seed):
    documents, seq_len = random_case(seed)
    documents = [f"{number}{text}" for number, text in enumerate(documents)]
    write_jsonl(Path("a.jsonl"), documents)
    text = prepare(Config(data=("a.jsonl",), tokenizer="bytes", eval_fraction=0.3))
    parts = text.train, text.held_out
    assert Counter(texts_of(parts[0]) + texts_of(parts[1])) == Counter(documents)
    for corpus in parts:
        stored = corpus.read(0, len(corpus))[0].tolist()
        text = [id for id in stored if id not in (BYTES.bos, BYTES.eos)]
        for whole, full in (False, False), (False, True), (True, True):
            predicted = targets(data.next_token_rows(corpus, BYTES, seq_len, whole=whole))
            assert predicted == [id for id in stored if id != BYTES.bos]
            rows = data.denoising_rows(
                corpus, BYTES, NoiseConfig(), seq_len, whole=whole, full=full
            )
            assert [id for id in targets(rows) if id not in (BYTES.bos, BYTES.eos)] == text


@SEEDS
def test_an_epoch_visits_each_row_once_on_any_number_of_hosts(seed):
    rng = default_rng(seed)
    count, hosts, each = (int(rng.integers(1, most)) for most in (200, 17, 5))
    rows = data.Rows(count=count, build=lambda index, rng: np.array([index + 1, rng.random()]))
    size, shares = hosts * each, rng.permutation(hosts * each).reshape(hosts, each).tolist()

    stream = np.zeros((-(-2 * count // size), size, 2))
    for step, batch in enumerate(stream):
        for own in shares:
            batch[own] = data.train_batch(rows, size, seed, step, only=own)
        assert (batch == data.train_batch(rows, size, seed, step)).all()  # Its noise too.
    for epoch in stream[..., 0].ravel()[: 2 * count].reshape(2, count):
        assert sorted(epoch) == list(range(1, count + 1))

    seen = [b[:, 0] for own in shares for b in data.eval_batches(rows, size, only=own)]
    assert sorted(filter(None, np.concatenate(seen))) == list(range(1, count + 1))


def test_a_store_of_ten_billion_tokens_gives_batches_from_its_far_end():
    """The files are sparse: all tokens and marks are 0, but for the last document's."""
    folder, tokens, documents = store_of(["The end."]), 10**10, 10**6
    ends = np.linspace(0, tokens - 10, documents, dtype="<i8")[1:]
    (folder / "ends.bin").write_bytes(np.append(ends, tokens).tobytes())
    for name, size in ("tokens.bin", 2), ("marks.bin", 1):
        last = (folder / name).read_bytes()
        with (folder / name).open("wb") as file:
            file.seek(size * tokens - len(last))
            file.write(last)
    header = f'{{"format": 1, "dtype": "<u2", "tokens": {tokens}, "documents": {documents}}}'
    Path(folder, "store.json").write_text(header)
    for checksums in folder.glob("*.crc"):
        checksums.unlink()

    rows = data.next_token_rows(open_store(folder), BYTES, 2048)
    assert data.train_batch(rows, 8, 0, 10**6).tokens.shape == (8, 2048)
    assert BYTES.backend.decode(data.eval_row(rows, rows.count - 1).targets.tolist()) == "The end."
