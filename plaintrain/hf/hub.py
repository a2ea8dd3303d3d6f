"""Download models from the Hugging Face hub or a bucket, and retry while the hub is busy."""

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock
import huggingface_hub

from plaintrain.settings import UserError
from plaintrain.system import storage
from plaintrain.system.console import causes, say

# The seconds to wait before each retry. The hub's rate limit counts requests over 300 seconds.
_WAITS = (1, 4, 15, 60, 120, 120)
_ATTEMPTS_IF_UNREACHABLE = 3  # when no connection can be opened at all


def _http_error(error: BaseException | None) -> tuple[int, BaseException | None]:
    """Return the HTTP status and the hub's own error, which the client wraps in other errors.

    If the hub sent no response, return (0, None).
    """
    while error:
        response = getattr(error, "response", None)
        if status := getattr(response, "status_code", 0):
            return status, error
        error = error.__cause__
    return 0, None


def _user_error(repo: str, error: Exception) -> UserError:
    """Turn a failed request into an error that names the cause and the fix."""
    status, hub_error = _http_error(error)
    cause = " ".join(str(hub_error or error).split("\n\n")[0].split())
    if isinstance(hub_error, huggingface_hub.errors.GatedRepoError):
        fix = "It is gated: accept its terms on the hub, and set HF_TOKEN to a token of yours"
    elif status == 429 or status >= 500:
        fix = "The hub is busy: repeat the command later. With HF_TOKEN set, its limits are higher"
    elif status:
        fix = "Check the name, or pass a local path. If it is private or gated, set HF_TOKEN"
    else:
        fix = "Check the connection and the disk, or pass a local path"
    return UserError(
        f"{repo} is no local path, and the Hugging Face hub did not give it ({cause}). {fix}."
    )


def _max_attempts(error: BaseException) -> int:
    """Return how many attempts this error is worth.

    Errors are recognized by their class names, since the HTTP library varies with the client.
    """
    if status := _http_error(error)[0]:
        return len(_WAITS) + 1 if status in (408, 429) or status >= 500 else 1
    names = " ".join(kind.__name__ for cause in causes(error) for kind in type(cause).__mro__)
    if "OfflineMode" in names or not re.search("TransportError|RequestException", names):
        return 1
    is_unreachable = re.search("ConnectError|ConnectTimeout|NewConnection|ProxyError", names)
    return _ATTEMPTS_IF_UNREACHABLE if is_unreachable else len(_WAITS) + 1


def with_retries(repo: str, ask: Callable[[], Any], *, retry: bool = True) -> Any:
    """Return `ask()`, and retry while the hub is busy or drops the connection."""
    for attempt in itertools.count(1):
        try:
            return ask()
        except Exception as error:  # The client's errors and its HTTP library's share no base.
            if not retry or attempt >= min(_max_attempts(error), len(_WAITS) + 1):
                raise _user_error(repo, error) from error
            status = _http_error(error)[0] or "nothing"
        wait = _WAITS[attempt - 1]
        say(f"The hub answered {status} for {repo}; trying again in {wait} s.", aside=True)
        time.sleep(wait)


def _download(repo: str, patterns: Sequence[str]) -> Path:
    """Download the matching files of NAME or NAME@REVISION, and return their folder."""
    name, _, revision = repo.partition("@")
    options: Any = {"revision": revision or None, "allow_patterns": list(patterns)}
    return Path(with_retries(repo, lambda: huggingface_hub.snapshot_download(name, **options)))


def _from_bucket(name: str, patterns: Sequence[str]) -> Path:
    """Copy the matching files of a model's or a run's folder next to the hub's downloads."""
    name = name.rstrip("/")
    folder = Path(huggingface_hub.constants.HF_HUB_CACHE).parent / "plaintrain/buckets"
    folder /= name.removeprefix("gs://")
    patterns = [inner + pattern for inner in ("", "model/") for pattern in patterns]
    stale = {copy for pattern in patterns for copy in folder.glob(pattern) if copy.name[0] != "."}
    for url, (_, version) in storage.objects(name).items():
        path = url.removeprefix(f"{name}/")
        if any(fnmatchcase(path, p) and path.count("/") == p.count("/") for p in patterns):
            copy = folder / path
            stale.discard(copy)
            stamp = copy.with_name(f".{copy.name}.version")
            with filelock.FileLock(copy.with_name(f".{copy.name}.lock")):
                if not (copy.exists() and stamp.exists() and stamp.read_text() == version):
                    storage.copy(storage.locate(url), copy)
                    storage.write(stamp, version)
    for copy in stale:  # The bucket no longer has these files.
        copy.unlink(missing_ok=True)
    return folder


def model_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return `name` if it is a local folder, or else download that model's matching files."""
    if storage.in_bucket(name):
        return _from_bucket(name, patterns)
    path = Path(name).expanduser()
    repo = name.partition("@")[0]
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "~", os.sep)) or repo.count("/") > 1:
        raise UserError(f"{name} is not a folder; give a model's folder or its name on the hub.")
    return _download(name, patterns)


def converted(name: str) -> str | None:
    """Return the revision in which the hub's bot converted a model's pickles to safetensors."""
    with suppress(Exception):  # The caller has advice for a model without a conversion.
        requests = huggingface_hub.get_repo_discussions(name, author="SFconvertbot")
        return next(f"{name}@{found.git_reference}" for found in requests if found.is_pull_request)
    return None


def dataset_path(url: str) -> tuple[str, str | None, str]:
    """Split hf://datasets/OWNER/NAME[@REVISION][/PATH] into its three parts."""
    revision = r"(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?"
    found: Any = re.match(rf"hf://datasets/([^/@]+(?:/[^/@]+)?){revision}/?(.*)", url)
    return found[1], found[2] and unquote(found[2]), found[3]


def dataset_configs(url: str) -> tuple[dict[str, list[str]], str]:
    """Return the globs of each config in a data set's card, and the default config's name."""

    def globs(files: Any) -> list[str]:
        if isinstance(files, dict):
            return globs(files.get("path", list(files.values())))
        if isinstance(files, list):
            return [glob for item in files for glob in globs(item)]
        return [files]

    name, revision, _ = dataset_path(url)
    card = huggingface_hub.dataset_info(name, revision=revision).card_data
    configs = {}
    default = "default"
    with suppress(TypeError, KeyError, AttributeError):  # A card may be malformed.
        for config in card.to_dict()["configs"] if card else ():
            paths = [
                Path(config.get("data_dir", "."), each)
                for each in globs(config.get("data_files", "*"))
            ]
            configs[str(config["config_name"])] = [str(path).replace("**/", "*") for path in paths]
            if config.get("default"):
                default = str(config["config_name"])
    return configs, default
