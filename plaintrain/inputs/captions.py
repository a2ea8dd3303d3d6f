"""Find images and their captions, and check every image before a run starts."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from plaintrain.hf import florence
from plaintrain.inputs import fields, images, readers, sources, text_files
from plaintrain.inputs.cache import cache_folder, cached, cached_json, digest
from plaintrain.inputs.fields import Record, some, text_of, value_of
from plaintrain.inputs.files import File
from plaintrain.inputs.records import CAPTIONS
from plaintrain.inputs.sources import Source, of_format
from plaintrain.settings import Config, UserError
from plaintrain.system import storage, workers
from plaintrain.system.console import progress_bar, say, say_counts


class Caption(NamedTuple):
    """One example. Its prompt is spelled out as the model reads it."""

    image: Path
    prompt: str
    text: str
    place: str  # where the example comes from, for error messages


def choose(found: list[File]) -> list[File]:
    """Choose a folder's tables of captions, or if it has none, its images."""
    texts = [file for file in of_format(found, ".txt") if not sources.describes_the_data(file)]
    tables = of_format(found, ".jsonl", ".parquet")
    tables += [file for file in of_format(found, ".json") if file.is_named]
    if not texts:  # Beside captions in .txt files, these would be something else.
        tables += [f for f in found if re.fullmatch(r"metadata\.csv|captions.*\.json", f.name)]
        tables = of_format(found, ".tar") or tables or of_format(found, ".arrow")
    if tables:
        return tables
    chosen = of_format(found, *images.ENDINGS)
    stems = {stem for file in chosen for stem in (file.local, file.local.with_suffix(""))}
    alone = [file for file in texts if file.local.with_suffix("") not in stems]
    if chosen and alone:
        say(f"Warning: left out, as there is no PNG, JPEG or WebP image for it: {some(alone)}")
    return chosen


@cache
def _texts_in(folder: Path, _version: object) -> dict[str, Path]:
    return {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".txt"}


def text_beside(path: Path) -> str | None:
    """Return the text of cat.jpg.txt or cat.txt for cat.jpg, or None if there is neither."""
    texts = _texts_in(path.parent.absolute(), path.parent.stat().st_mtime_ns)
    file = texts.get(path.name) or texts.get(path.stem)
    return text_files.read_text(File(path.with_name(file.name))) if file else None


def _image_path(cfg: Config, table: File, value: Any) -> Path:
    """Return the file that a table names, or a file in the cache for an image that it holds."""
    if isinstance(value, dict):  # as `datasets` stores an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        name = xxh3_128_hexdigest(value)
        path = cache_folder(cfg) / "images" / name[:2] / name
        if not (path.exists() and path.stat().st_size == len(value)):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(value)
            draft.replace(path)
        return path
    path = table.local.parent / str(value)
    return path if path.exists() else table.local.parent / str(value).replace("\\", "/")  # Windows


def _coco(table: File, record: Record) -> Iterator[Record]:
    """Yield a record for each caption in a COCO annotation file.

    For example, annotations/captions_val2017.json describes the images in val2017/.
    """
    split = table.local.stem.partition("_")[2]
    folders = [f"../{split}", f"../images/{split}", split, "../images", "images"]
    folder = next((name for name in folders if (table.local.parent / name).is_dir()), ".")
    try:
        names = {image["id"]: image["file_name"] for image in record["images"]}
        for annotation in record["annotations"]:
            name = f"{folder or '.'}/{names[annotation['image_id']]}"
            yield {"image": name, "caption": annotation["caption"]}
    except (KeyError, TypeError) as error:
        raise UserError(f"these are not COCO's captions ({error!r}).") from error


def _of_table(cfg: Config, table: File, remarks: Counter[str]) -> Iterator[Caption]:
    """Yield a table's captions. Its fields may have our names, imagefolder's or Florence-2's."""
    text_names = [cfg.text_field]
    if cfg.text_field == Config.text_field:
        text_names += ["caption", "suffix"]

    def convert(record: Record) -> list[tuple[Path, str, str]]:
        if fields.has(record, "images", "annotations"):
            return [caption for each in _coco(table, record) for caption in convert(each)]
        if not (fields.has(record, "image") or fields.has(record, "file_name")):
            raise UserError(f"there is no field 'image', only {list(record)!s:.500}.")
        name = next((name for name in text_names if fields.has(record, name)), cfg.text_field)
        text = text_of(record, name, "--text-field")
        image = value_of(record, "image") or value_of(record, "file_name")
        if not (image and text.strip()):
            remarks[f"skipped {{}} records whose {name!r} or image is empty"] += 1
            return []
        prompt = text_of(record, "prompt") or text_of(record, "prefix") or cfg.prompt
        return [(_image_path(cfg, table, image), florence.spell_out(prompt), text)]

    headers = [[text, image] for text in text_names for image in ("image", "file_name")]
    for place, captions in readers.read(table, readers.Reading(headers), convert):
        for image, prompt, text in captions:
            is_embedded = image.is_relative_to(cache_folder(cfg) / "images")
            yield Caption(image, prompt, text, f"{table}, {place}" if is_embedded else str(image))


def read(cfg: Config, files: Sequence[File]) -> list[Caption]:
    """Read the captions beside the images among `files`, and those in the tables."""
    paths = [file.local for file in files if file.format in images.ENDINGS]
    prompt = florence.spell_out(cfg.prompt)
    captions = [Caption(path, prompt, text_beside(path) or "", str(path)) for path in paths]
    if missing := [each.image.with_suffix(".txt") for each in captions if not each.text]:
        raise UserError(
            f"a caption is missing or empty: {some(missing)}. Write it, or move its image away."
        )
    remarks = Counter[str]()
    for file in files:
        if file.format not in images.ENDINGS:
            captions += _of_table(cfg, file, remarks)
    say_counts(remarks)
    if not captions:
        raise UserError(f"there is no caption in {some(files)}; give other data.")
    return captions


def _for_each_image(label: str, function: Callable, captions: list[Caption]) -> list[Any]:
    """Return `function` of each caption's image. One error names all the images that fail."""
    places = {caption.image: caption.place for caption in captions}
    faults = []

    def attempt(path: Path) -> Any:
        try:
            with images.naming_faults(path):
                return function(path)
        except UserError as error:
            faults.append(str(error).replace(str(path), places[path]))
            return None

    with workers.threads() as threads:
        bar = progress_bar(
            label, len(places), iterable=threads.map(attempt, places), leave=False, delay=2
        )
        results = dict(zip(places, bar, strict=True))
    if faults:
        raise UserError(f"{some(sorted(faults), '; ')}. Replace such files or leave them out.")
    return [results[caption.image] for caption in captions]


def _pixel_key(path: Path) -> int:
    image = images.open_image(path, 1)
    return xxh3_64_intdigest(image.tobytes(), image.width)


def source(cfg: Config, files: list[File]) -> Source:
    """Decode every image once, so that none fails during the run, and list the captions."""
    captions = read(cfg, files)
    hashes = _for_each_image(
        "checking files", lambda p: sha256(p.read_bytes()).hexdigest(), captions
    )
    decode = partial(_for_each_image, "checking images", _pixel_key, captions)
    keys = cached_json(cfg, f"pixels-{digest(hashes)}", decode, share=False)

    def write(folder: Path) -> None:
        with storage.writing(folder / "captions.jsonl") as file:
            for caption, key in zip(captions, keys, strict=True):
                record = {"prompt": caption.prompt, "text": caption.text, "key": key}
                file.write(json.dumps(record).encode() + b"\n")

    content = digest(hashes, [(caption.prompt, caption.text) for caption in captions])
    listed = File(cached(cfg, f"captions-{content}", write) / "captions.jsonl")
    return Source(CAPTIONS, {listed: listed.sha256()}, [CAPTIONS], content, captions=captions)
