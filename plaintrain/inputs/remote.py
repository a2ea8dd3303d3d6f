"""Data on the hub or in a bucket: listed without a download, and fetched a file at a time."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.hf_api import RepoFile

from config import UserError
from plaintrain.hf import hub
from plaintrain.system import storage

_HUB_PATH = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(@(?:refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*?))?/*"
)


@dataclass(frozen=True)
class File:
    """As much of a Path as the readers use. To open one on the hub is to fetch it."""

    url: str
    size: int
    version: str  # The hub's commit, or the object's generation.
    sha256: str | None  # if the listing has it
    content: str  # It changes when the bytes do.
    cache: Path  # where a copy lies until it is tokenised
    copy: Path | None = None  # that copy, for those who need not ask

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def _kept(self) -> Path:
        name = hashlib.sha256(f"{self.url} {self.content}".encode()).hexdigest()[:24]
        return self.cache / f"unfinished-download-{name}"

    def resolve(self) -> str:
        return self.url

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.size)

    def open(self, mode: str = "rb") -> IO[bytes]:
        if storage.in_bucket(self.url) and not self.copy:
            return storage.locate(self.url).open("rb")
        return (self.copy or self.fetch()).open("rb")

    def fetch(self) -> Path:
        """A copy in the cache, unless the hub's own has one."""
        if not storage.in_bucket(self.url):
            repo, path = _on_the_hub(self.url)
            where: Any = {"repo_type": "dataset", "revision": self.version}
            name = repo.partition("@")[0]
            if isinstance(own := huggingface_hub.try_to_load_from_cache(name, path, **where), str):
                return Path(own)
        if not (copy := self._kept / "whole").exists():
            self._kept.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._kept) as scratch:
                if storage.in_bucket(self.url):
                    storage.copy(storage.locate(self.url), draft := Path(scratch, "draft"))
                else:
                    get = partial(huggingface_hub.hf_hub_download, name, path, local_dir=scratch)
                    draft = Path(hub.patiently(repo, partial(get, **where)))
                draft.replace(copy)
        return copy


def forget(files: Iterable[Any]) -> None:
    """Delete the copies of those that are remote, and what a kill has left of one."""
    for file in files:
        if isinstance(file, File):
            shutil.rmtree(file._kept, ignore_errors=True)


def is_remote(name: str) -> bool:
    """Whether an entry of --data lies on the hub or in a bucket."""
    return name.startswith(("hf://", "gs://"))


def _on_the_hub(name: str) -> tuple[str, str]:
    """NAME or NAME@REVISION, and the path in it."""
    if match := _HUB_PATH.fullmatch(name):
        return match[1] + unquote(match[2] or ""), match[3] or ""
    raise UserError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")


def matches(pattern: str, url: str, *, inside: bool = False) -> bool:
    """Whether `url` fits the glob, or lies `inside` a folder that does."""

    def fit(wanted: list[str], parts: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted and (inside or not parts)
        if wanted[0] == "**":
            return fit(wanted[1:], parts) or fit(wanted, parts[1:])
        is_alike = parts[0] == wanted[0] or fnmatchcase(parts[0], wanted[0])
        return is_alike and fit(wanted[1:], parts[1:])

    return fit(pattern.rstrip("/").split("/"), url.split("/"))


def _fixed(pattern: str) -> str:
    return re.split(r"[^/]*[*?\[]", pattern)[0].rstrip("/")


def _folder(name: str) -> Path:
    """For what is kept of `name`, beside the hub's own downloads."""
    return hub._assets(hashlib.sha256(name.encode()).hexdigest()[:24])


def _ask_the_hub(name: str) -> list[list[Any]]:
    """For each file, the first fields of a File. That is kept, and so are the card's configs."""
    repo, path = _on_the_hub(name)
    (id, _, revision), root = repo.partition("@"), name.rstrip("/").removesuffix(path).rstrip("/")
    about = huggingface_hub.dataset_info(id, revision=revision or None)
    folder = (_fixed(path) if _fixed(path) != path else path.rpartition("/")[0]) or None
    where: Any = {"repo_type": "dataset", "revision": about.sha, "recursive": True}
    rows = [
        [f"{root}/{f.path}", f.size, str(about.sha), f.lfs.sha256 if f.lfs else None, f.blob_id]
        for f in huggingface_hub.list_repo_tree(id, folder, **where)
        if isinstance(f, RepoFile)
    ]
    card = about.card_data.to_dict() if about.card_data else {}
    storage.write(_folder(name) / "configs.json", json.dumps(card.get("configs", [])))
    storage.write(_folder(name) / "listing.json", json.dumps(rows))
    return rows


def listing(name: str, cache: Path) -> list[File]:
    """The files of `name`. Where the hub does not answer, those that it last gave."""
    if storage.in_bucket(name):
        found = storage.objects(_fixed(name)).items()
        rows: Any = [[url, size, version, None, version] for url, (size, version) in found]
    else:
        (repo, _), last = _on_the_hub(name), _folder(name) / "listing.json"
        try:
            rows = hub.patiently(repo, partial(_ask_the_hub, name), retry=not last.exists())
        except UserError:
            if not (last.exists() or huggingface_hub.constants.HF_HUB_OFFLINE):
                raise
            rows = json.loads(last.read_bytes()) if last.exists() else []
    hidden, files = re.compile(r"/(\.|~\$)"), [File(*row[:5], cache) for row in rows]  # type: ignore[call-arg]
    files = [file for file in files if not hidden.search(file.url, len(_fixed(name)))]
    return [file for file in files if matches(name, file.url, inside=True)]


def configs(name: str) -> tuple[dict[str, list[str]], str | None]:
    """By the card of a listed data set: the paths or globs of each config, and the default one."""

    def paths(files: Any) -> list[str]:
        if isinstance(files, dict):
            return paths(files.get("path", list(files.values())))
        return (
            [path for each in files for path in paths(each)] if isinstance(files, list) else [files]
        )

    found, default = {}, "default"
    with suppress(OSError, TypeError, KeyError):  # Anyone may write a card.
        for config in json.loads((_folder(name) / "configs.json").read_bytes()):
            own, folder = str(config["config_name"]), config.get("data_dir", ".")
            found[own] = [str(Path(folder, path)) for path in paths(config.get("data_files", "**"))]
            default = own if config.get("default") else default
    return found, default


def is_in(pattern: str, file: Any) -> bool:
    """Whether a data set's `file`, or its download, fits a `pattern` that starts at its top."""
    path = _on_the_hub(str(file))[1] if isinstance(file, File) else str(file)
    return matches(f"**/{pattern}" if isinstance(file, Path) else pattern, path, inside=True)


def download(name: str) -> tuple[Path, str]:
    """All of `name`, to keep: a folder, and the pattern that means `name` there."""
    if storage.in_bucket(name):
        wanted = name, name.removesuffix(".bin") + ".idx"
        found = storage.objects(_fixed(wanted[0])) | storage.objects(_fixed(wanted[1]))
        found = {k: v for k, v in found.items() if any(matches(w, k, inside=True) for w in wanted)}
        return hub._mirror(found), name.removeprefix("gs://")
    repo, path = _on_the_hub(name)
    loose = path.replace("**/", "*") or "*"  # The hub's * crosses folders, and **/ demands one.
    patterns = [loose, f"{loose}/*", f"{loose.removesuffix('.bin')}.idx"]
    return hub.download(repo, patterns, dataset=True), path
