"""Join two files that hold sources and targets line by line, such as train.src and train.tgt."""

import json
import re
from functools import partial
from itertools import zip_longest
from pathlib import Path

from plaintrain.inputs import cache, fields, text_files
from plaintrain.inputs.files import File
from plaintrain.inputs.sources import SIDES, of_format
from plaintrain.settings import Config, UserError
from plaintrain.system import storage

_SOURCE = re.compile("(?<![a-z])(source|src)(?![a-z])")


def _write(names: list[str], source: File, target: File, folder: Path) -> None:
    with storage.writing(folder / f"{source.local.name}.jsonl") as out:
        pairs = zip_longest(text_files.lines(source), text_files.lines(target))
        for number, lines in enumerate(pairs, 1):
            texts = [(line or "").rstrip("\n") for line in lines]
            if None in lines and "".join(texts).strip():
                raise UserError(
                    f"{source} and {target} look like the two sides of pairs, but only one has a "
                    f"line {number:,}. Fix that, or for plain text give each a --data-weights."
                )
            place = f"{source}, line {number}: "
            fields.check_size(max(map(len, texts)), fields.LONGEST_EXAMPLE, place)
            out.write(json.dumps(dict(zip(names, texts, strict=True))).encode() + b"\n")


def joined(cfg: Config, files: list[File]) -> list[File]:
    """Replace each two such files by one JSON Lines file in the cache."""
    names = [cfg.source_field, cfg.target_field]
    by_path = {str(file).lower(): file for file in files}
    result = {file: file for file in files}
    for source in of_format(files, ".txt", *SIDES):
        folder = str(source).lower().removesuffix(source.name)
        for word in "target", "tgt", "trg":
            target = by_path.get(folder + _SOURCE.sub(word, source.name))
            if target not in (None, source) and target in result:
                hashes = [cache.file_hash(cfg, side) for side in (source, target)]
                entry = f"pairs-{cache.digest(names, hashes, source.local.name)}"
                written = cache.cached(cfg, entry, partial(_write, names, source, target))
                result[source] = File(written / f"{source.local.name}.jsonl")
                del result[target]
                break
    if alone := of_format(list(result.values()), *SIDES):
        raise UserError(f"{alone[0]} is one side of pairs; give the other too, or their folder.")
    return list(result.values())
