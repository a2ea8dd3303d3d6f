"""Tokenizers: loaded, trained or plain bytes, and saved for transformers."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

import hub
from config import UserError

_FILES = ("tokenizer.json", "vocab.json", "merges.txt")
# The spellings that each control token goes by. The first is BART's.
_SPELLINGS = {
    "bos": ("<s>", "[CLS]", "<bos>"),
    "pad": ("<pad>", "[PAD]"),
    "eos": ("</s>", "[SEP]", "<eos>"),
    "mask": ("<mask>", "[MASK]"),
}
_BART_CONTROLS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """A tokenizer with the ids of its control tokens. `backend` encodes text and adds nothing."""

    backend: tokenizers.Tokenizer
    bos: int
    pad: int
    eos: int
    mask: int

    @property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1


def _control(spelling: str) -> AddedToken:
    # A <mask> stands for words with the space before them, so in a prompt it swallows one.
    return AddedToken(spelling, special=True, lstrip=spelling in _SPELLINGS["mask"])


def _break_up(backend: tokenizers.Tokenizer, spellings: Iterable[str]) -> None:
    """SentencePiece has control tokens among its ordinary pieces, so keep it from seeing them."""
    for spelling in spellings:
        if backend.token_to_id(spelling) in backend.encode(spelling).ids:
            opening = tokenizers.Regex(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})")
            steps = [backend.pre_tokenizer, pre_tokenizers.Split(opening, "merged_with_previous")]
            backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])


def _wrap(backend: tokenizers.Tokenizer) -> Tokenizer:
    """Find the control tokens, add those that are missing, and make `backend` keep all text."""
    spelled = {}
    for role, spellings in _SPELLINGS.items():
        known = (spelling for spelling in spellings if backend.token_to_id(spelling) is not None)
        spelling = next(known, spellings[0])
        backend.add_special_tokens([_control(spelling)])
        spelled[role] = spelling
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None
    backend.encode_special_tokens = True  # A literal "</s>" in a document stays text.
    if isinstance(backend.model, models.Unigram):
        _break_up(backend, spelled.values())
    vocab = backend.get_vocab()
    return Tokenizer(backend=backend, **{role: vocab[name] for role, name in spelled.items()})


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def train_bpe(documents: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE of at most `vocab_size` tokens. It can spell any text in any script."""
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_control(spelling) for spelling in _BART_CONTROLS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(documents, trainer)
    return _wrap(backend)


def has_tokenizer(folder: Path) -> bool:
    """Whether `load_tokenizer` finds its files in `folder`."""
    whole, vocab, merges = ((folder / name).is_file() for name in _FILES)
    return whole or (vocab and merges)


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer in a file, a folder or a hub model, or one token a byte for "bytes"."""
    if name == "bytes":
        return train_bpe([], vocab_size=0)
    path = Path(name).expanduser()
    if not path.is_file():
        folder = hub.model_folder(name, _FILES)
        if not has_tokenizer(folder):
            raise UserError(
                f"{name} has no tokenizer.json, nor a vocab.json with a merges.txt; "
                "choose another with --tokenizer."
            )
        path = folder / "tokenizer.json"
    try:
        if path.is_file():
            return _wrap(tokenizers.Tokenizer.from_file(str(path)))
        files = (str(path.with_name(file)) for file in ("vocab.json", "merges.txt"))
        return _wrap(_byte_level(models.BPE.from_file(*files)))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(
            f"{name} does not load as a tokenizer ({error}); give a Hugging Face tokenizer.json."
        ) from error


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write the files from which transformers encodes a text as training did: BOS, text, EOS."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    names = {role: str(backend.id_to_token(getattr(tokenizer, role))) for role in _SPELLINGS}
    backend.post_processor = processors.RobertaProcessing(
        (names["eos"], tokenizer.eos), (names["bos"], tokenizer.bos), add_prefix_space=False
    )
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        # The generic class follows tokenizer.json. BART's own would rebuild it as a byte-level BPE.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": name for role, name in names.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
