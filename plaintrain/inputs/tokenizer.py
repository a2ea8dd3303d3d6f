"""Load a tokenizer, train one or use plain bytes, and save a tokenizer for transformers."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import (
    AddedToken,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from plaintrain.hf import florence, hub
from plaintrain.inputs import fields
from plaintrain.settings import UserError
from plaintrain.system import storage

_FILES = ("tokenizer.json", "vocab.json", "merges.txt")
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
# An export copies these files unchanged for other tools, such as tokenizer.model for llama.cpp.
# The first four hold a whole tokenizer in a format that we cannot read.
_PASSED_ON = ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt"]
_PASSED_ON += ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
ALL_FILES = ["tokenizer.json", _SETTINGS, _TEMPLATE, *_PASSED_ON]
# The usual spellings of each special token. The first spelling is BART's.
_SPELLINGS = {
    "bos": ("<s>", "[CLS]", "<bos>"),
    "pad": ("<pad>", "[PAD]"),
    "eos": ("</s>", "[SEP]", "<eos>"),
    "mask": ("<mask>", "[MASK]"),
}
_DECODER_SPELLINGS = {
    "bos": ("<|begin_of_text|>", *_SPELLINGS["bos"]),
    "eos": ("<|end_of_text|>", "<|endoftext|>", *_SPELLINGS["eos"]),
    "pad": _SPELLINGS["pad"],
}
_BART_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
_LONG_WORD = regex.compile(r"\p{L}{256}|\p{N}{256}|[^\s\p{L}\p{N}]{256}|\s{256}")
_OTHER_SPECIALS = ("<unk>", florence.IMAGE_TOKEN)
# These special tokens stand in for a part of a text, so they do not mark its start or end.
_PLACEHOLDERS = (*_OTHER_SPECIALS, "[UNK]", *_SPELLINGS["mask"])
_QWEN_SPLIT_PATTERN = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# An export drops these keys of tokenizer_config.json, since transformers would rebuild the
# tokenizer from them. The files that we save already have their effect.
_BUILD_KEYS = {"tokenizer_class", "auto_map", "added_tokens_decoder", "legacy", "add_prefix_space"}
_BUILD_KEYS |= {"add_bos_token", "add_eos_token", "model_max_length"}
_PATHS = {"name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file"}


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """A tokenizer and the ids of its special tokens. `backend` adds no BOS or EOS to a text."""

    backend: tokenizers.Tokenizer
    bos: int
    pad: int
    eos: int
    mask: int
    # A decoder needs only an EOS, which stands in for the mask and for a missing BOS or padding.
    for_decoder: bool = False
    bos_in_prompts: bool = True  # for a decoder: whether transformers puts a BOS before a text
    image: int | None = None  # the id that transformers puts at the positions of an image
    chat_template: str | None = None
    date: str = ""  # the date that the chat template uses for today, as YYYY-MM-DD
    declared: str = "{}"  # a decoder's tokenizer_config.json, if an export may inherit it
    # A text that starts or ends with one of these special tokens is already templated.
    edges: tuple[str, ...] = ()
    max_length: int | None = None  # the longest sequence that its model was trained on
    # The files that an export copies unchanged, by name.
    files: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    @property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @property
    def decoder_special_ids(self) -> list[int]:
        """Return a decoder's BOS and EOS, which can differ between otherwise equal tokenizers."""
        return [self.bos, self.eos] if self.for_decoder else []

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepend a BOS to a decoder's `ids`, if its prompts take a BOS and `ids` lack one."""
        needs_bos = self.bos_in_prompts and ids[:1] != [self.bos]
        return [self.bos, *ids] if needs_bos else list(ids)


def _special_token(spelling: str) -> AddedToken:
    # A <mask> replaces words and the space before them, so in a prompt it absorbs that space.
    return AddedToken(spelling, special=True, lstrip=spelling in _SPELLINGS["mask"])


def _break_up(backend: tokenizers.Tokenizer, spellings: Iterable[str]) -> None:
    """Split these special tokens after their first character, so that a text never yields them.

    SentencePiece has special tokens in its ordinary vocabulary, so it would match them in a text.
    """
    for spelling in spellings:
        if backend.token_to_id(spelling) in backend.encode(spelling).ids:
            opening = tokenizers.Regex(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})")
            steps = [backend.pre_tokenizer, pre_tokenizers.Split(opening, "merged_with_previous")]
            backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])


def _first_known(backend: tokenizers.Tokenizer, spellings: Iterable[object], default: str) -> str:
    """Return the first of the `spellings` that is in the vocabulary, or else `default`."""
    known = (s for s in spellings if isinstance(s, str) and backend.token_to_id(s) is not None)
    return next(known, default)


def _decoder_specials(backend: tokenizers.Tokenizer, declared: dict[str, Any]) -> dict[str, str]:
    """Return the spelling of each special token of a decoder, preferring tokenizer_config.json's.

    Only the EOS is required, since a pretrained decoder's embedding has no row for a new token.
    """

    def find(role: str, default: str) -> str:
        token = declared.get(f"{role}_token")
        if isinstance(token, dict):
            token = token.get("content")
        # A usual spelling may be an ordinary token, as Qwen's <s> is, so guess only added tokens.
        # A bare vocabulary has no added tokens, so there any spelling counts.
        guesses = [each for each in _DECODER_SPELLINGS[role] if each in added or not added]
        return _first_known(backend, [token, *guesses], default)

    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    eos = find("eos", _SPELLINGS["eos"][0])
    return {"eos": eos, "bos": find("bos", eos), "pad": find("pad", eos), "mask": eos}


def _specials(backend: tokenizers.Tokenizer) -> list[str]:
    return sorted(t.content for t in backend.get_added_tokens_decoder().values() if t.special)


def _wrap(
    backend: tokenizers.Tokenizer, for_decoder: bool = False, declared: dict[str, Any] | None = None
) -> Tokenizer:
    """Find the special tokens, add any that are missing, and make `backend` keep all text."""
    if for_decoder:
        spellings = _decoder_specials(backend, declared or {})
    else:
        spellings = {
            role: _first_known(backend, names, names[0]) for role, names in _SPELLINGS.items()
        }
    for spelling in spellings.values():
        if not (for_decoder and spelling in _specials(backend)):
            backend.add_special_tokens([_special_token(spelling)])
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None
    backend.encode_special_tokens = True  # A literal "</s>" in a document stays text.
    if isinstance(backend.model, models.Unigram):
        _break_up(backend, spellings.values())
    vocab = backend.get_vocab()
    ids: dict[str, Any] = {role: vocab[name] for role, name in spellings.items()}
    edges = tuple(each for each in _specials(backend) if each not in _PLACEHOLDERS)
    return Tokenizer(backend=backend, for_decoder=for_decoder, edges=edges, **ids)


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _in_short_words(text: str) -> Iterator[str]:
    """Cut `text` inside very long words, since BPE training is quadratic in a word's length."""
    cuts = [match.end() for match in _LONG_WORD.finditer(text)]
    return (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` is a byte-level BPE."""
    is_bpe = isinstance(tokenizer.backend.model, models.BPE)
    return is_bpe and isinstance(tokenizer.backend.decoder, decoders.ByteLevel)


def _split_as_qwen(backend: tokenizers.Tokenizer) -> None:
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def as_qwen(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of a byte-level BPE that splits text as Qwen's tokenizer does.

    transformers splits text this way for any tokenizer that comes with a model of the type qwen2.
    """
    if not is_byte_level(tokenizer):
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    _split_as_qwen(backend)
    backend.encode_special_tokens = True
    return replace(tokenizer, backend=backend)


def _apply_settings(backend: tokenizers.Tokenizer, declared: dict[str, Any]) -> None:
    """Add tokenizer_config.json's tokens, and apply LLaMA's rule for spaces after special ones."""
    listed = declared.get("added_tokens_decoder") or {}
    for id in sorted(listed, key=int):
        token = {key: value for key, value in listed[id].items() if key[0] != "_"}
        if backend.token_to_id(token["content"]) is not None or int(id) == backend.get_vocab_size():
            backend.add_tokens([AddedToken(**token)])
    is_llama = str(declared.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and backend.token_to_id("▁") is not None:
        scheme = "always" if declared.get("legacy") else "first"
        if declared.get("add_prefix_space") is False:
            scheme = "never"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)


def train_bpe(documents: Iterable[str], vocab_size: int, *, qwen: bool = False) -> Tokenizer:
    """Train a byte-level BPE of at most `vocab_size` tokens. It can encode text in any script."""
    backend = _byte_level(models.BPE())
    if qwen:
        _split_as_qwen(backend)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_special_token(spelling) for spelling in _BART_SPECIALS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(chain.from_iterable(map(_in_short_words, documents)), trainer)
    return _wrap(backend)


def numbers_tokenizer(size: int, *, for_decoder: bool = False) -> Tokenizer:
    """Return a stand-in tokenizer for data that has only ids.

    Each id below `size` is spelled as its number, and the special tokens get the next ids.
    """
    backend = tokenizers.Tokenizer(models.WordLevel({str(id): id for id in range(size)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _wrap(backend, for_decoder)


def has_tokenizer(folder: Path) -> bool:
    """Return whether `folder` has the files that `load_tokenizer` needs."""
    has_json, has_vocab, has_merges = ((folder / name).is_file() for name in _FILES)
    return has_json or (has_vocab and has_merges)


def _template(file: Path, declared: dict[str, Any]) -> str | None:
    """Return the chat template in `file`, or else the default template in tokenizer_config.json."""
    found = file.read_text("utf-8") if file.exists() else declared.get("chat_template")
    if isinstance(found, list):
        return next((each["template"] for each in found if each["name"] == "default"), None)
    return found


def trained_length(folder: Path) -> int | None:
    """Return the model_max_length of the tokenizer in `folder`, if it has a real one."""
    length = fields.read_object(folder / _SETTINGS).get("model_max_length")
    return int(length) if isinstance(length, int | float) and 0 < length < 2**31 else None


def missing_tokenizer(name: str, folder: Path) -> UserError:
    """Return the error for a model `name`, in `folder`, that has no tokenizer which we read."""
    problem = f"{name} has no tokenizer.json, nor a vocab.json with a merges.txt."
    other = next((file for file in _PASSED_ON[:4] if (folder / file).exists()), None)
    if not other:
        return UserError(f"{problem} Name the --tokenizer that it was trained with.")
    code = "from transformers import AutoTokenizer as T; "
    code += f"T.from_pretrained({json.dumps(str(folder), ensure_ascii=False)}).backend_tokenizer"
    code += f".save({json.dumps(str(folder / 'tokenizer.json'), ensure_ascii=False)})"
    return UserError(
        f"{problem} To convert its {other}, install transformers, sentencepiece and protobuf, "
        f"and run:\npython -c {shlex.quote(code)}"
    )


def _read(path: Path, for_decoder: bool) -> Tokenizer:
    """Read a tokenizer.json, or else the vocab.json and merges.txt beside `path`."""
    folder = path.parent
    if path.is_file():
        backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    else:
        model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        backend = _byte_level(model)
    declared = fields.read_object(folder / _SETTINGS) if for_decoder else {}
    _apply_settings(backend, declared)
    added_to_a_text = backend.encode("").ids
    size = backend.get_vocab_size()
    tokenizer = _wrap(backend, for_decoder, declared)

    is_in_a_model = (folder / _SETTINGS).exists() or (folder / "config.json").exists()
    is_unchanged = is_in_a_model and backend.get_vocab_size() == size
    # A tokenizer that ends each text with an EOS would leave a decoder nothing to continue.
    keeps_settings = is_unchanged and added_to_a_text in ([], [tokenizer.bos])
    names = _PASSED_ON if is_unchanged and path.name == "tokenizer.json" else []
    adds_bos = added_to_a_text[:1] == [tokenizer.bos]
    return replace(
        tokenizer,
        bos_in_prompts=adds_bos or (for_decoder and not keeps_settings),
        chat_template=_template(folder / _TEMPLATE, declared) if for_decoder else None,
        declared=json.dumps(declared if keeps_settings else {}),
        max_length=trained_length(folder),
        files={name: (folder / name).read_bytes() for name in names if (folder / name).is_file()},
    )


def load_tokenizer(name: str, *, for_decoder: bool = False) -> Tokenizer:
    """Load the tokenizer in a file, a folder or a hub model. "bytes" has a token per byte."""
    if name == "bytes":
        return _wrap(train_bpe([], vocab_size=0).backend, for_decoder)
    path = storage.locate(name)
    if path.is_file() and path.name in _PASSED_ON[:4]:
        raise missing_tokenizer(str(path.parent), path.parent)
    if not path.is_file():
        folder = path if storage.in_bucket(path) else hub.model_folder(name, ALL_FILES)
        if not has_tokenizer(folder):
            raise missing_tokenizer(name, folder)
        path = folder / "tokenizer.json"
    try:
        return _read(path, for_decoder)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(
            f"{name} does not load as a tokenizer ({error}); give a Hugging Face tokenizer.json."
        ) from error


def with_image_token(tokenizer: Tokenizer) -> Tokenizer:
    """Add the token that Florence-2's processor needs, if it is missing."""
    tokenizer = with_special_tokens(tokenizer, [florence.IMAGE_TOKEN])
    return replace(tokenizer, image=tokenizer.backend.token_to_id(florence.IMAGE_TOKEN))


def with_special_tokens(tokenizer: Tokenizer, spellings: Iterable[str]) -> Tokenizer:
    """Return a copy of `tokenizer` that also has these special tokens."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens([AddedToken(spelling, normalized=False) for spelling in spellings])
    backend.encode_special_tokens = True
    has_grown = backend.get_vocab_size() > tokenizer.backend.get_vocab_size()
    return replace(tokenizer, backend=backend, files={} if has_grown else tokenizer.files)


def with_special_token_ids(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of `tokenizer` that encodes a special token in a text as that token's id."""
    # `encode_special_tokens` is not serialized, so the copy has it off.
    return replace(tokenizer, backend=tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()))


def with_markup(tokenizer: Tokenizer, *, mask: bool = False) -> Tokenizer:
    """Return a copy of `tokenizer` that encodes and decodes markup tokens such as <loc_12>.

    With `mask`, the mask token counts as markup too. BOS, EOS, padding, <unk> and <image> do not:
    their spellings are encoded as plain text, and their ids are left out of decoded text.
    """
    special_ids = {tokenizer.bos, tokenizer.eos, tokenizer.pad}
    if not mask:
        special_ids.add(tokenizer.mask)
    serialized = json.loads(tokenizer.backend.to_str())
    for token in serialized["added_tokens"]:
        token["special"] = token["id"] in special_ids or token["content"] in _OTHER_SPECIALS
    backend = tokenizers.Tokenizer.from_str(json.dumps(serialized))
    backend.encode_special_tokens = True
    return replace(tokenizer, backend=backend)


def encode(tokenizer: Tokenizer, text: str, what: str = "the prompt") -> list[int]:
    """Return the ids of `text`, with no BOS or EOS. `what` names the text in an error."""
    try:
        return tokenizer.backend.encode(text).ids
    except Exception as error:  # tokenizers raises nothing narrower.
        raise UserError(f"the tokenizer cannot encode {what} {text!r:.60} ({error}).") from error


def settings_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the content of the tokenizer_config.json to save for `tokenizer`."""
    roles = _DECODER_SPELLINGS if tokenizer.for_decoder else _SPELLINGS
    settings: dict[str, Any] = {
        # The generic class follows tokenizer.json. A family's class would rebuild the tokenizer.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{r}_token": tokenizer.backend.id_to_token(getattr(tokenizer, r)) for r in roles},
    }
    declared = json.loads(tokenizer.declared)
    # CTranslate2 needs an unk_token for a BART or a GPT-2. GPT-2's unk_token is its EOS.
    unknown = [name for name in ("<unk>", "[UNK]") if name in _specials(tokenizer.backend)]
    if unknown or not tokenizer.for_decoder or settings["eos_token"] == "<|endoftext|>":
        settings["unk_token"] = next(iter(unknown), settings["eos_token"])
    if tokenizer.image is not None:
        settings["extra_special_tokens"] = {"image_token": florence.IMAGE_TOKEN}
    if tokenizer.max_length:
        settings["model_max_length"] = tokenizer.max_length
    if isinstance(declared.get("extra_special_tokens"), list):  # transformers 4 needs an object.
        declared["additional_special_tokens"] = declared.pop("extra_special_tokens")
    for key, value in declared.items():
        if key in _BUILD_KEYS | _PATHS:
            continue
        if value is not None or key in ("bos_token", "unk_token"):
            settings[key] = value
    template = {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return template | settings


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write the files from which transformers encodes a prompt as training does."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    bos, eos = ((str(backend.id_to_token(id)), id) for id in (tokenizer.bos, tokenizer.eos))
    if not tokenizer.for_decoder:
        backend.post_processor = processors.RobertaProcessing(eos, bos, add_prefix_space=False)
    elif tokenizer.bos_in_prompts:
        backend.post_processor = processors.TemplateProcessing(
            [bos[0], "$A"], [bos[0], "$A", "$B"], special_tokens=[bos]
        )
    for name, content in tokenizer.files.items():
        storage.write(folder / name, content)
    if tokenizer.chat_template:
        storage.write(folder / _TEMPLATE, tokenizer.chat_template)
    storage.write(folder / _SETTINGS, json.dumps(settings_of(tokenizer), indent=2))
    storage.write(folder / "tokenizer.json", backend.to_str(pretty=True))
