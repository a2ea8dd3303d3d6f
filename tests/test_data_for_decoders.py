"""What a decoder reads: its rows, its control tokens and a budget in tokens."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import data
from config import UserError, parse_args
from helpers import SMALL_GPT, corpus_of, metrics_of, prose, run_gpt, run_small, write_jsonl
from plaintrain.inputs.tokenizer import load_tokenizer, numbers_tokenizer, save_tokenizer
from plaintrain.runs.sizes import targets_per_row
from prepare import prepare

BYTES = load_tokenizer("bytes", for_decoder=True)
# As in GPT-2, one id is both BOS and EOS, and id 0 is ordinary text.
NUMBERS = numbers_tokenizer(50, for_decoder=True)


def number_texts(lengths):
    rng = np.random.default_rng(0)
    return [" ".join(map(str, rng.integers(0, 4, length))) for length in lengths]


def pieces(rows):
    """(tokens, targets) of each segment, after a check of its positions and weights."""
    for index in range(rows.count):
        row = rows.build(index, None)
        assert row.weights.any() and (row.weights == (row.segments > 0)).all()
        for segment in range(1, row.segments.max() + 1):
            inside = row.segments == segment
            assert row.positions[inside].tolist() == list(range(inside.sum()))
            if inside.any():
                yield row.tokens[inside].tolist(), row.targets[inside].tolist()


def encoded(texts, tokenizer):
    return [[tokenizer.bos, *tokenizer.backend.encode(text).ids, tokenizer.eos] for text in texts]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seq_len", [4, 7, 16, 64])
@pytest.mark.parametrize("tokenizer", [BYTES, NUMBERS], ids=["bos and eos", "one id"])
def test_every_token_after_a_bos_is_a_target_once(tokenizer, seq_len, whole):
    texts = number_texts([1, 14, 15, 16, 1, 1, 3, 40, 2, 6, 5, 31, 3])
    documents = encoded(texts, tokenizer)
    rows = data.next_token_rows(corpus_of(texts, tokenizer), tokenizer, seq_len, whole=whole)
    found = list(pieces(rows))
    assert [id for ids, _ in found for id in ids] == [id for ids in documents for id in ids[:-1]]
    assert [id for _, ids in found for id in ids] == [id for ids in documents for id in ids[1:]]
    assert not any(tokenizer.bos in ids[1:] for ids, _ in found)  # Each document has a segment.
    if whole:
        assert all((ids[:-1], ids[1:]) in found for ids in documents if len(ids) - 1 <= seq_len)


def test_id_zero_is_read_and_predicted():
    rows = data.next_token_rows(corpus_of(["0 0 0"], NUMBERS), NUMBERS, 8)
    assert list(pieces(rows)) == [([50, 0, 0, 0], [0, 0, 0, 50])]


def test_a_lone_document_is_split_with_no_target_lost_or_shared():
    texts = number_texts([100])
    save_tokenizer(NUMBERS, Path("numbers"))
    write_jsonl(Path("a.jsonl"), texts)
    flags = "--data a.jsonl --tokenizer numbers --eval-fraction 0.2"
    text = prepare(parse_args([*SMALL_GPT, *flags.split()]))
    parts = text.train, text.held_out
    head, tail = (
        [id for _, ids in pieces(data.next_token_rows(part, NUMBERS, 8, whole=whole)) for id in ids]
        for part, whole in zip(parts, (False, True), strict=True)
    )
    assert head + tail == encoded(texts, NUMBERS)[0][1:] and len(tail) == 19


@pytest.mark.parametrize(
    ("vocabulary", "declared", "controls"),
    [
        (["a", "<|endoftext|>"], {}, (1, 1)),
        (["<unk>", "<s>", "</s>"], {}, (1, 2)),
        (["a", "<|begin_of_text|>", "<|end_of_text|>"], {}, (1, 2)),
        (
            ["<s>", "</s>", "go", "stop"],
            {"bos_token": {"content": "go"}, "eos_token": "stop"},
            (2, 3),
        ),
    ],
)
def test_a_decoders_tokenizer_gains_no_ids(vocabulary, declared, controls):
    ids = {token: id for id, token in enumerate(vocabulary)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(ids)).save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps(declared))
    tokenizer = load_tokenizer(".", for_decoder=True)
    assert (tokenizer.bos, tokenizer.eos) == controls and tokenizer.vocab_size == len(vocabulary)


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_gpt, run_small], ids=["gpt", "bart"])
def test_a_budget_of_tokens_is_met_within_an_update_and_can_be_raised(run, corpus_file):
    for budget in (3000, 9e3):
        run("--tokens", budget, "--out", "run")
        assert abs(metrics_of("run", "loss")[-1]["tokens"] - budget) < 8 * 48
    with pytest.raises(UserError, match="give only one"):
        run("--tokens", 100, "--steps", 3)


def test_training_rows_are_full():
    rows = data.next_token_rows(corpus_of(prose(50)), BYTES, 64)
    assert targets_per_row(rows, 64) > 62
