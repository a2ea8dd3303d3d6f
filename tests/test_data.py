"""Noise, packing and order."""

from collections import Counter
from itertools import permutations
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.random import default_rng

import data
import utils
from config import Config
from helpers import BYTES, corpus_of, prose, write_jsonl
from plaintrain.inputs.samples import documents as sample_documents
from plaintrain.inputs.tokenizer import train_bpe
from plaintrain.settings import NoiseConfig
from prepare import prepare

MASK = -1
CLEAN = NoiseConfig(mask_rate=0, permute_rate=0)


def noised(words, cfg, seed):
    """A document whose word n is tokens 3n onwards: 1, 2 or 3 of them."""
    tokens = np.concatenate([3 * n + np.arange(1 + n % 3) for n in range(words)])
    marks = np.where(tokens % 3 == 0, data.WORD, 0)
    return tokens.tolist(), data.add_noise(tokens, marks, cfg, MASK, default_rng(seed), room=99)


def spans(result, words):
    """The words that each mask hides, read from the words on either side of it."""
    firsts = [-1] + [t // 3 if t != MASK else None for t in result if t == MASK or t % 3 == 0]
    firsts.append(words)
    triples = zip(firsts, firsts[1:], firsts[2:], strict=False)
    return [after - before - 1 for before, here, after in triples if here is None]


def segments_of(rows):
    return [rows.tokens[rows.segments == n] for n in range(1, rows.segments.max() + 1)]


def targets_of(row):
    return [row.targets[row.segments == n].tolist() for n in range(1, row.segments.max() + 1)]


def all_rows(rows):
    return [rows.build(index, default_rng(index)) for index in range(rows.count)]


def text_tokens(tokens):
    return [token for token in tokens if token not in (BYTES.bos, BYTES.eos)]


# --- Noise ---


@pytest.mark.parametrize(("rate", "mean"), [(0.3, 3.0), (0.15, 3.0), (0.3, 5.0)])
def test_spans_have_the_stated_rate_and_poisson_lengths(rate, mean):
    cfg = NoiseConfig(mask_rate=rate, mean_span=mean, permute_rate=0)
    lengths, hidden = [], []
    for seed in range(1000):
        tokens, result = noised(150, cfg, seed)
        kept = [token for token in result if token != MASK]
        kept_words = {token // 3 for token in kept}
        assert kept == [token for token in tokens if token // 3 in kept_words]  # Whole, in order.
        lengths += spans(result, 150)
        hidden.append(1 - len(kept) / len(tokens))
    assert np.mean(hidden) == pytest.approx(rate, abs=0.005)
    assert np.mean(lengths) == pytest.approx(mean, rel=0.02)
    poisson = np.exp(-mean) * np.cumprod([1, *(mean / np.arange(1, 8))])
    np.testing.assert_allclose(np.bincount(lengths)[:8] / len(lengths), poisson, rtol=0.3)
    np.testing.assert_allclose(np.bincount(lengths)[:8] / len(lengths), poisson, atol=0.01)


def test_one_sentence_documents_are_hidden_at_the_stated_rate_too():
    results = [noised(15, NoiseConfig(), seed) for seed in range(2000)]
    kept = [np.isin(tokens, result).mean() for tokens, result in results]
    assert 1 - np.mean(kept) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(
    ("sentences", "space"),
    [
        (["One is here.", "Is two?", "Three!"], " "),
        (["山が高い。", "川は長いか？", "空だ！"], ""),
        (["यह एक है।", "वह दो है।", "तीन है।"], " "),
    ],
)
def test_three_sentences_come_out_in_all_six_orders(sentences, space):
    corpus = corpus_of([space.join(sentences)])
    rows = data.denoising_rows(corpus, BYTES, NoiseConfig(mask_rate=0), 128)
    orders = Counter()
    for seed in range(1000):
        text = BYTES.backend.decode(rows.build(0, default_rng(seed)).source.tokens.tolist())
        orders[text.replace(" ", "")] += 1
    assert set(orders) == {"".join(order).replace(" ", "") for order in permutations(sentences)}
    assert min(orders.values()) > 125


def test_without_noise_the_source_is_the_target():
    for row in all_rows(data.denoising_rows(corpus_of(prose(20)), BYTES, CLEAN, 64)):
        np.testing.assert_array_equal(row.source.tokens, row.targets)


def test_insertions_never_overflow_a_row():
    insertions = NoiseConfig(mask_rate=0.1, mean_span=0.1)
    rows = all_rows(data.denoising_rows(corpus_of(prose(50)), BYTES, insertions, 32))
    assert any((row.source.segments > 0).all() for row in rows)
    for row in rows:
        assert row.source.segments.max() == row.segments.max()
        assert all(source[-1] == BYTES.eos for source in segments_of(row.source))


# --- Packing ---


def test_a_row_is_laid_out_as_bart_expects():
    a, b = [0, 10, 11, 2], [0, 20, 2]
    row = data.pack_pairs([[0, 4, 2], b], [a, b], 8, BYTES)
    assert row.targets.tolist() == [0, 10, 11, 2, 0, 20, 2, 1]
    assert row.tokens.tolist() == [2, 0, 10, 11, 2, 0, 20, 1]
    assert row.weights.tolist() == [1, 1, 1, 1, 1, 1, 1, 0]
    assert row.positions.tolist() == [0, 1, 2, 3, 0, 1, 2, 0]
    assert row.segments.tolist() == [1, 1, 1, 1, 2, 2, 2, 0]
    assert row.source.tokens.tolist() == [0, 4, 2, 0, 20, 2, 1, 1]
    assert row.source.segments.tolist() == [1, 1, 1, 2, 2, 2, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [{}, {"whole": True}, {"full": True}], ids=str)
@pytest.mark.parametrize("seq_len", [4, 5, 17, 64, 256])
def test_packing_loses_and_repeats_no_token(seq_len, kind):
    for seed in range(3):
        documents = [*prose(12, (1, 9), seed), "x", "y" * 700, "z"]
        corpus = corpus_of(default_rng(seed).permutation(documents).tolist())
        rows = data.denoising_rows(corpus, BYTES, NoiseConfig(), seq_len, **kind)
        packed = [target for row in all_rows(rows) for target in targets_of(row)]
        assert all(t == [BYTES.bos, *text_tokens(t), BYTES.eos] and len(t) > 2 for t in packed)
        stored, _ = corpus.read(0, len(corpus))
        assert text_tokens(np.concatenate(packed)) == text_tokens(stored)


def test_a_lone_document_is_split_without_loss_or_overlap():
    (text,) = prose(1, (40, 40))
    write_jsonl(Path("a.jsonl"), [text])
    split = prepare(Config(data=("a.jsonl",), tokenizer="bytes", eval_fraction=0.1))
    parts = (split.train, False), (split.held_out, True)
    rows = [data.denoising_rows(corpus, BYTES, CLEAN, 64, whole=whole) for corpus, whole in parts]
    head, tail = (np.concatenate([row.targets for row in all_rows(part)]) for part in rows)
    assert BYTES.backend.decode([*head, *tail]) == text
    assert len(BYTES.backend.decode(tail.tolist())) == pytest.approx(0.1 * len(text), abs=2)


@pytest.mark.parametrize("kind", ["articles", "sentences"])
def test_rows_are_at_least_nine_tenths_full(kind):
    paragraphs = sample_documents()[:600]
    documents = {
        "articles": ["\n".join(paragraphs[n : n + 100]) for n in range(0, 600, 100)],
        "sentences": [sentence for text in paragraphs for sentence in text.split(". ")],
    }[kind]
    tokenizer = train_bpe(paragraphs, 4000)
    rows = data.denoising_rows(corpus_of(documents, tokenizer), tokenizer, NoiseConfig(), 256)
    assert np.mean([row.weights for row in all_rows(rows)]) >= 0.9


def test_evaluation_splits_no_document_that_fits_a_row():
    documents = [*prose(40), "a" * 62, "b" * 63]
    rows = data.denoising_rows(corpus_of(documents), BYTES, CLEAN, 64, whole=True)
    packed = Counter(BYTES.backend.decode(t) for row in all_rows(rows) for t in targets_of(row))
    fitting = Counter(text for text in documents if len(text) <= 62)
    assert 10 < fitting.total() < len(documents) and fitting <= packed


# --- Order ---


@pytest.fixture
def rows():
    documents = [f"{n:03} {text}" for n, text in enumerate(prose(40, (2, 4)))]
    return data.denoising_rows(corpus_of(documents), BYTES, NoiseConfig(), 96)


def stream(rows, batch_size, count, seed=0):
    """The first `count` training rows, as (target, source)."""
    batches = [data.train_batch(rows, batch_size, seed, n) for n in range(count // batch_size + 1)]
    pairs = [pair for b in batches for pair in zip(b.targets, b.source.tokens, strict=True)]
    return [(target.tobytes(), source.tobytes()) for target, source in pairs[:count]]


def test_each_epoch_has_every_row_once_in_a_new_order_with_new_noise(rows):
    assert rows.count % 7
    both = stream(rows, 7, 2 * rows.count)
    first, second = dict(both[: rows.count]), dict(both[rows.count :])
    assert set(first) == set(second) == {row.targets.tobytes() for row in all_rows(rows)}
    assert len(first) == rows.count and list(first) != list(second)
    assert np.mean([first[row] != second[row] for row in first]) > 0.9


def test_the_stream_depends_on_the_seed_and_not_on_the_batch_size(rows):
    assert stream(rows, 3, 70) == stream(rows, 8, 70) != stream(rows, 8, 70, seed=1)


@pytest.mark.parametrize("batch_size", [1, 8, 200])
def test_evaluation_has_every_row_once_with_fixed_noise(rows, batch_size):
    def seen(batch_size):
        batches = list(data.eval_batches(rows, batch_size))
        assert all(len(batch.tokens) == batch_size for batch in batches)
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
        return jax.tree.map(lambda array: array[joined.weights.any(-1)], joined)

    np.testing.assert_array_equal(seen(batch_size).targets, [row.targets for row in all_rows(rows)])
    np.testing.assert_array_equal(seen(batch_size).source.tokens, seen(5).source.tokens)
    assert BYTES.mask in seen(batch_size).source.tokens


def test_prefetch_gives_each_device_its_rows_in_order_and_passes_errors_on(rows):
    def batches():
        yield from (data.train_batch(rows, 16, 0, step) for step in range(4))
        raise OSError("the disk is gone")

    fetched = data.prefetch(batches(), utils.make_mesh())
    for step in range(4):
        tokens = next(fetched).tokens
        assert [shard.data.shape for shard in tokens.addressable_shards] == [(2, 96)] * 8
        np.testing.assert_array_equal(tokens, data.train_batch(rows, 16, 0, step).tokens)
    with pytest.raises(OSError, match="the disk is gone"):
        next(fetched)
