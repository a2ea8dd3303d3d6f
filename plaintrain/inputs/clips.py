"""Read the Large World Model's records, which mix text with vision codes.

    {"fields": "[vision],caption", "vision": [17, 4093, ...], "caption": "a cat"}

becomes BOS, <vision>, each frame's codes and its end, </vision>, the caption, EOS. The two tags are
ordinary text, so a pretrained tokenizer needs no new ids.
"""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from data import CODE, UNSCORED
from plaintrain.inputs import fields
from plaintrain.inputs.fields import Record
from plaintrain.inputs.tokenizer import Tokenizer, encode
from plaintrain.settings import Config, ModelConfig, UserError

OPENING, CLOSING = "<vision>", "</vision>"
_SPECIAL_TOKENS = {"<|bos|>": "bos", "<|eos|>": "eos"}


class Part(NamedTuple):
    """A text, the name of a special token, or the codes of frames."""

    value: Any
    flags: int
    is_special: bool = False


def _with_ends(cfg: ModelConfig, frames: np.ndarray, max_frames: int = 0) -> np.ndarray:
    """Flatten `frames`, with the end-of-frame code after each and end-of-clip after the last."""
    if 0 < max_frames < len(frames):
        frames = frames[np.linspace(0, len(frames) - 1, max_frames).astype(int)]
    codes = np.pad(frames, [(0, 0), (0, 1)], constant_values=cfg.vision_codes).ravel()
    codes[-1] += 1
    return codes


def _frames(cfg: ModelConfig, name: str, values: list[Any]) -> np.ndarray:
    if not cfg.vision_codes:
        raise UserError(f"{name!r} holds codes, and the model reads text only; use an lwm preset.")
    if wrong := [value for value in values if type(value) is not int]:
        raise UserError(
            f"{name!r} holds {wrong[0]!r:.40}, and codes are whole numbers in one list."
        )
    if not values or len(values) % cfg.frame_codes:
        raise UserError(
            f"{name!r} has {len(values):,} codes, which is not whole frames of {cfg.frame_codes}. "
            "Keep the data's codebook beside it, or give --model.frame-codes."
        )
    if wrong := [code for code in (min(values), max(values)) if not 0 <= code < cfg.vision_codes]:
        raise UserError(
            f"{name!r} has the code {wrong[0]}, and the model's are 0 to {cfg.vision_codes - 1}. "
            "Leave the ends of frames out, or give --model.vision-codes."
        )
    return np.array(values).reshape(-1, cfg.frame_codes)


def read(cfg: Config, record: Record) -> list[Part]:
    """Return the parts in the order of the record's "fields". Those in brackets are not targets."""
    if not isinstance(record["fields"], str):
        raise UserError("'fields' must be a text, such as \"[vision],caption\".")
    parts = []
    for entry in map(str.strip, record["fields"].split(",")):
        name = re.sub(r"^\[\s*(.*?)\s*\]$", r"\1", entry)
        flags = 0 if name == entry else UNSCORED
        names = name.split("+")
        if name in _SPECIAL_TOKENS:
            parts.append(Part(_SPECIAL_TOKENS[name], flags, is_special=True))
        elif missing := [each for each in names if each not in record]:
            raise UserError(f"there is no field {missing[0]!r}, only {list(record)}.")
        elif isinstance(record.get(name), list):
            codes = _with_ends(cfg.model, _frames(cfg.model, name, record[name]), cfg.max_frames)
            parts += [Part(OPENING, flags), Part(codes, flags | CODE), Part(CLOSING, flags)]
        elif wrong := [each for each in names if not isinstance(record[each], str)]:
            kind = type(record[wrong[0]]).__name__
            raise UserError(f"{wrong[0]!r} holds {kind}, not text or a list of codes.")
        else:
            text = " ".join(record[each] for each in names)
            fields.check_size(len(text), fields.LONGEST_EXAMPLE)
            parts.append(Part(fields.encodable(text), flags))
    return parts


def to_lines(codes: np.ndarray, caption: str, **more: str) -> str:
    """Return a clip as JSON Lines. With a caption, it has a record for each direction."""
    record = {"vision": codes.ravel().tolist()} | ({"caption": caption} if caption else {}) | more
    orders = ["[caption],vision", "[vision],caption"] if caption else ["vision"]
    return "".join(json.dumps({"fields": order} | record) + "\n" for order in orders)


def prompt_ids(cfg: ModelConfig, tokenizer: Tokenizer, frames: np.ndarray) -> list[int]:
    """Return the ids that a batch has for `frames`, between the two tags."""
    ids = cfg.vocab_size + _with_ends(cfg, frames)
    return [*encode(tokenizer, OPENING), *ids.tolist(), *encode(tokenizer, CLOSING)]
