"""Hold a run's tokenized and split data, build its sequences, and describe it for the summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

import data
from data import Rows
from plaintrain.inputs import bpe, dataset, mixtures, packing, templates
from plaintrain.inputs.cache import digest
from plaintrain.inputs.documents import TEMPLATED
from plaintrain.inputs.records import CAPTIONS, CHATS, CLIPS, PAIRS, PREFERENCES, TOKENS
from plaintrain.inputs.split import Split, Subset
from plaintrain.inputs.tokenizer import Tokenizer, load_tokenizer, numbers_tokenizer
from plaintrain.nn.custom_loss import name_of
from plaintrain.settings import Config, UserError

_SAMPLED = 64  # A program's sequences are recognized by their count and a sample of this size.


class Collator(NamedTuple):
    """A program's own way to make sequences of --data. docs/library.md has an example."""

    rows: Callable[[Config, Any, Tokenizer], Rows]  # It gets the training or the validation set.
    answers: Sequence[str] = ()  # the fields of each record's answers, if it has several
    special_tokens: Sequence[str] = ()  # to add to the vocabulary

    @property
    def name(self) -> str:
        return name_of(self.rows)


def answer_fields(cfg: Config, answers: Sequence[str], prompt: str = "prompt") -> list[str]:
    """Put the prompt's field before those of the `answers`. --source-field overrules it."""
    prompt = prompt if cfg.source_field == Config.source_field else cfg.source_field
    return [prompt, *answers] if answers else []


def content_of(cfg: Config, subset: Subset) -> Any:
    """Return a data.Corpus for text, packing.Answers for preferences, and else packing.Examples."""
    source = subset.pool.source
    if source.kind == PREFERENCES:
        return packing.Answers(subset.content, len(source.settings[0]) - 1, cfg.seq_len)
    return subset.content


def _describe(cfg: Config, subset: Subset, rows: Rows) -> str:
    content = subset.content
    kind = subset.pool.source.kind
    if subset.pool.is_stream:
        few = {None: "ids from .bin", 0: "the end of a document"}
        documents = few.get(content.documents) or f"{content.documents:,} documents"
        return f"{documents}, {len(content):,} tokens, {rows.count:,} sequences"
    count = len(content_of(cfg, subset))
    prompts, targets = content.lengths.sum(0)
    if kind == PAIRS:
        return f"{count:,} pairs, {prompts:,} source tokens, {targets:,} target tokens"
    noun = {CHATS: "conversations", CAPTIONS: "captioned images"}.get(kind, kind)
    return f"{count:,} {noun}, {prompts + targets:,} tokens"


def _checked(cfg: Config, rows: Rows) -> Rows:
    """Check a program's sequences. On a device, an index past a table would give no error."""

    def build(*arguments: Any) -> Any:
        sequence = rows.build(*arguments)
        source = sequence.source or sequence
        count = cfg.model.vocab_size + cfg.model.vision_vocab_size
        if bool(sequence.source) != bool(cfg.model.encoder_layers):
            raise UserError("a sequence must have a source exactly if the model has an encoder.")
        if any(
            x.min() < 0 or x.max() >= count
            for x in (sequence.tokens, sequence.targets, source.tokens)
        ):
            raise UserError(f"a sequence has an id outside the model's 0 to {count - 1:,}.")
        if max(sequence.positions.max(), source.positions.max()) >= cfg.model.max_positions:
            raise UserError(
                f"a sequence goes past the model's {cfg.model.max_positions:,} positions."
            )
        return sequence

    return replace(rows, build=build)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A run's data, tokenized and split."""

    cfg: Config
    tokenizer: Tokenizer
    split: Split
    fingerprints: dict[str, str]  # for each setting that names content, a hash of that content
    has_chats: bool = False
    collator: Collator | None = None
    own_rows: tuple[Rows, Rows] | None = None  # a program's, in place of the split

    def _contents(self, subsets: list[Subset]) -> Any:
        contents = [content_of(self.cfg, subset) for subset in subsets]
        return contents if self.cfg.data_weights else next(iter(contents), None)

    @property
    def train(self) -> Any:
        """Return the training set, or for a mixture a list with each source's training set."""
        return self._contents(self.split.training)

    @property
    def held_out(self) -> Any:
        """Return the validation set, or for a mixture a list with each source's."""
        return self._contents(self.split.validation)

    @property
    def evaluated(self) -> list[Subset]:
        """Return the validation sets that are not empty."""
        return [subset for subset in self.split.validation if not subset.is_empty]

    @property
    def paired(self) -> bool:
        """Return whether all sequences are made of examples that have a prompt and a target."""
        return {subset.pool.is_stream for subset in self.split.training} == {False}

    @property
    def turn_end(self) -> int | None:
        """Return the id that ends an answer in the chat template, if the data may use it."""
        pools = [subset.pool for subset in self.split.training]
        may_be_chats = any(TEMPLATED in p.remarks or p.source.kind == PAIRS for p in pools)
        if self.tokenizer.chat_template and (self.has_chats or self.own_rows or may_be_chats):
            return templates.template(self.tokenizer).turn_end()
        return None

    def _rows(self, cfg: Config, subsets: list[Subset], to_train: bool) -> Rows:
        each = []
        for subset in subsets:
            if self.collator:
                rows = self.collator.rows(cfg, content_of(cfg, subset), self.tokenizer)
                each.append(_checked(cfg, rows))
            elif subset.pool.is_stream:  # A clip stays with its caption in training too.
                whole = not to_train or subset.pool.source.kind == CLIPS
                each.append(data.text_rows(cfg, subset.content, self.tokenizer, whole))
            else:
                each.append(packing.rows(cfg, subset.content, self.tokenizer))
            if not each[-1].count:
                raise UserError(
                    "the validation ids have no token to predict; give more as --eval-data."
                )
        if not each:  # This sequence only gives the step its shapes.
            empty = data.pack_pairs([], [], cfg.seq_len, self.tokenizer)
            return Rows(count=int(to_train), build=lambda *_: empty)
        weights = [subset.pool.source.weight for subset in subsets]
        return mixtures.mixed(each, weights, to_train=to_train) if cfg.data_weights else each[0]

    def rows(self, cfg: Config) -> tuple[Rows, Rows]:
        """Return the sequences to train on and those to evaluate, of which there may be none."""
        if self.own_rows:
            return _checked(cfg, self.own_rows[0]), _checked(cfg, self.own_rows[1])
        return self._rows(cfg, self.split.training, True), self._rows(cfg, self.evaluated, False)

    def longest(self, cfg: Config, subsets: list[Subset]) -> int:
        """Return the most positions that one document of these `subsets` takes in a sequence."""
        longest = cfg.seq_len if self.own_rows else 0
        for subset in subsets:
            if not subset.pool.is_stream:
                longest = max(longest, packing.longest(cfg, subset.content, self.tokenizer))
                continue
            for numbers, _ in subset.blocks():
                tokens = np.diff(subset.pool.bounds(numbers)).max(initial=0)
                longest = max(longest, int(tokens) - self.tokenizer.for_decoder)
                if longest >= cfg.seq_len:
                    return cfg.seq_len
        return longest

    def bytes_per_token(self) -> float | None:
        """Return how many bytes of UTF-8 a token stands for, in a sample of the training text."""
        special = self.tokenizer.backend.get_added_tokens_decoder()
        samples = []
        for pool in (subset.pool for subset in self.split.training):
            if pool.source.kind not in (TOKENS, CLIPS):
                corpus = pool.content if pool.is_stream else pool.content.corpus
                starts = range(0, len(corpus), max(len(corpus) // 16, 1000))
                samples += [corpus.read(n, min(n + 1000, len(corpus)))[0] for n in starts]
        ids = [id for sample in samples for id in sample.tolist() if id not in special]
        return len(self.tokenizer.backend.decode(ids).encode()) / len(ids) if ids else None

    def describe(self, subsets: list[Subset], rows: Rows, drawn: int | None = None) -> list[str]:
        """Describe some `subsets`. A mixture gives its sources' epochs for `drawn` sequences."""
        if not rows.count:
            return ["nothing"]
        if self.own_rows:
            return [f"{rows.count:,} sequences of the program's own"]
        if not rows.mixed:
            return [_describe(self.cfg, subsets[0], rows)]
        lines = [f"{len(subsets)} sources, {rows.count:,} sequences"]
        total = sum(weight for weight, _ in rows.mixed)
        for subset, (weight, own) in zip(subsets, rows.mixed, strict=True):
            line = f"{subset.pool.source.name or '--eval-data'}: {_describe(self.cfg, subset, own)}"
            if drawn is not None:
                line += f"; {weight / total:.1%}, {drawn * weight / total / own.count:.2f} epochs"
            lines.append(line)
        return lines

    def notes(self, cfg: Config) -> list[str]:
        """Say what is truncated or cut."""
        notes = []
        for train, validation in zip(*self.split, strict=False):
            prefix = f"{train.pool.source.name}: " if cfg.data_weights else ""
            if not train.pool.is_stream:
                found = packing.notes(cfg, train.content, validation.content, self.tokenizer)
                notes += [prefix + note for note in found]
            elif train.pool.source.kind == CLIPS:
                numbers = np.concatenate([numbers for numbers, _ in train.blocks()])
                lengths = np.diff(train.pool.bounds(numbers)) - 1
                if cut := (lengths > cfg.seq_len).sum():
                    notes.append(
                        f"{prefix}{cut:,} of {len(lengths):,} documents, of up to "
                        f"{lengths.max():,} tokens, are cut into sequences that do not see each "
                        "other. Raise --seq-len or lower --max-frames to keep clips whole."
                    )
        return notes


# --- Sequences that a program brings itself, in place of --data and --eval-data ---


def hash_of_rows(rows: Rows) -> str:
    """Hash a program's sequences by their count, a sample and their own digest."""
    sample = [data.eval_row(rows, n) for n in range(0, rows.count, -(-rows.count // _SAMPLED))]
    content = [np.asarray(array).tobytes().hex() for array in jax.tree.leaves(sample)]
    return digest(rows.count, content, *filter(None, [rows.digest]))


def named_after(cfg: Config, rows: Rows | None, eval_rows: Rows | None) -> Config:
    """Give `cfg` the length of these sequences, and their hashes in place of file names."""
    if not rows or cfg.data or cfg.eval_data:
        raise UserError("give rows, with eval_rows or without, and then no data or eval_data.")
    if min(rows.count, eval_rows.count if eval_rows else rows.count - 1) < 1:
        raise UserError("there must be a sequence to train on, and one to evaluate on.")
    return replace(
        cfg,
        data=(hash_of_rows(rows),),
        eval_data=(hash_of_rows(eval_rows),) if eval_rows else (),
        seq_len=len(data.eval_row(rows, 0).tokens),
    )


def of_rows(
    cfg: Config, rows: Rows, eval_rows: Rows | None, tokenizer: Tokenizer | None
) -> Prepared:
    """Wrap a program's rows. Without `eval_rows`, the last of `rows` are held out."""
    if not eval_rows:
        build = rows.build
        count = max(round(cfg.eval_fraction * rows.count), 1)
        rows = replace(rows, count=rows.count - count)
        eval_rows = replace(rows, count=count, build=lambda n, rng: build(rows.count + n, rng))
    for_decoder = cfg.model.encoder_layers == 0
    size = None if tokenizer else bpe.size(cfg)
    if size:  # There is no text to train a BPE on. The last ids become the special tokens.
        count = (cfg.model.vocab_size or size) - (1 if for_decoder else 4)
        tokenizer = numbers_tokenizer(count, for_decoder=for_decoder)
    tokenizer = tokenizer or load_tokenizer(cfg.tokenizer, for_decoder=for_decoder)
    hashes = {"data": cfg.data[0], "eval_data": "".join(cfg.eval_data)}
    return Prepared(
        cfg=cfg,
        tokenizer=tokenizer,
        split=Split([], []),
        fingerprints=hashes | {"tokenizer": dataset.fingerprint(tokenizer)},
        own_rows=(rows, eval_rows),
    )
