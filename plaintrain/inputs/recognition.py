"""Which kind of data some files hold, and a hash of all that decides their tokens."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from config import Config, UserError
from plaintrain.inputs import captions, chats, clips, codebook, ids, pairs, readers, text
from plaintrain.inputs.cache import digest, file_hash, remembered
from plaintrain.inputs.pieces import Found
from plaintrain.system import workers
from plaintrain.system.console import say
from utils import progress_bar


def _survey(cfg: Config, path: Path) -> tuple[str, int]:
    """A .bin file's hash and largest id."""
    file = ids.open_file(path)
    kind = "bin" if file.dtype == "<u2" else f"bin-{file.dtype[-2:]}"
    content, largest, looks_wider = remembered(cfg, path, kind, partial(ids.survey, file))
    if looks_wider and file.dtype == "<u2":
        say(f"Warning: every second id in {path} is 0. It is read as uint16; is it wider?")
    return content, largest


def _first_fields(cfg: Config, files: list[Path]) -> tuple[Any, set[str]]:
    """The first file that is not empty, and its first record's fields, in lower case too."""
    headers = [[cfg.text_field], list(pairs.fields(cfg)), chats.ALPACA]
    for path in files:
        find = partial(readers.first_fields, path, headers)
        fields = find() if isinstance(path, Path) else remembered(cfg, path, "fields-2", find)
        if fields is not None:
            return path, {name.strip().casefold() for name in fields} | set(fields)
    return files and files[0], set()


def _holds_pairs(cfg: Config, path: Path, fields: set[str]) -> bool:
    """Many corpora of plain text have a field "source" too, so the text's field goes first."""
    has_text = cfg.text_field in fields
    if "image" in fields and has_text:
        say(f"This model has no image encoder, so only the text of {path} is read.")
    if (cfg.source_field, cfg.target_field) == (Config.source_field, Config.target_field):
        return not has_text and set(pairs.fields(cfg)) <= fields
    named = {name.partition(".")[0].casefold() for name in pairs.fields(cfg)}
    return not cfg.data_weights or named <= fields  # The flags serve those sources that have them.


def _holds_conversations(cfg: Config, path: Path, fields: set[str]) -> bool:
    lists = [name for name in chats.LISTS if name in fields]
    if not (lists or set(chats.ALPACA) <= fields):
        return False
    if cfg.text_field in fields and cfg.text_field not in (*lists, "instruction"):
        mend = f"--text-field {[*lists, 'instruction'][0]}"
        say(f"Only the {cfg.text_field!r} of {path} is read. For its conversations, give {mend}.")
        return False
    if cfg.model.encoder_layers:
        raise UserError(
            f"{path} holds conversations, which need a decoder, such as one from --init. "
            "For pairs, give --source-field and --target-field."
        )
    return True


def _holds_records(cfg: Config, files: list[Path], first: Path, fields: set[str]) -> bool:
    """For a model without vision codes, "fields" may also be some other thing beside a text."""
    if cfg.model.vision_codes:
        return any(map(clips.holds_records, files))
    if cfg.model.encoder_layers or {cfg.text_field, cfg.source_field} & fields:
        return False
    return "fields" in fields and isinstance(first, Path) and clips.holds_records(first)


def _for_each(function: Callable, cfg: Config, files: list[Path]) -> list[Any]:
    with workers.threads(8) as threads:
        results = threads.map(partial(function, cfg), files)
        return [*progress_bar("checking files", len(files), iterable=results, leave=False, delay=2)]


def recognise(cfg: Config, files: list[Path]) -> Found:
    """The kind of `files`, and a hash of all that decides their tokens but the tokenizer."""
    if cfg.model.image_size:
        return captions.recognise(cfg, files)
    if with_ids := [path for path in files if readers.file_format(path) == ".bin"]:
        if with_ids != files:
            raise UserError(
                f"{with_ids[0]} holds ids, and other files text; give one kind, or --data-weights."
            )
        digests, largest = zip(*_for_each(_survey, cfg, files), strict=True)
        hashes, most = (dict(zip(files, each, strict=True)) for each in (digests, largest))
        return Found(ids, files, digest(digests), hashes, largest_ids=most)
    hashes = dict(zip(files, _for_each(file_hash, cfg, files), strict=True))
    contents = [[readers.file_format(path), content] for path, content in hashes.items()]
    (first, fields), sample = _first_fields(cfg, files), [] if files else readers.sample_documents()

    def found(kind: Any, *layout: Any) -> Found:
        return Found(
            kind, files, digest(contents or sample, *layout), hashes, layout, records=sample
        )

    if _holds_records(cfg, files, first, fields):
        book, model = codebook.find([file.parent for file in files]), cfg.model
        layout = model.vision_codes, model.frame_codes, cfg.max_frames, book and book.digest
        return found(clips, cfg.text_field, cfg.txt_document, layout)
    if cfg.model.vision_codes and not cfg.data_weights:
        say(f"{first} has no vision codes. To make them of pictures, run prepare.py first.")
    if files and _holds_pairs(cfg, first, fields):
        return found(pairs, list(pairs.fields(cfg)))
    if files and _holds_conversations(cfg, first, fields):
        return found(chats, "conversations")
    return found(text, cfg.text_field, cfg.txt_document)
