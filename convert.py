"""Hugging Face folders in and out.

transformers keeps each layer and expert apart, and most matrices as (outputs, inputs). We stack
them and keep a matrix as (inputs, outputs). Both ways, the weights pass a part at a time, so that
no host or device needs room for the whole model. Only safetensors are read, so nothing in a folder
is executed.
"""

import json
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory
from jax.sharding import NamedSharding, PartitionSpec

import checkpoint
from model import init_params, param_table
from plaintrain import edits, fingerprint
from plaintrain.hf import adapters, families, florence, generation_config, hub
from plaintrain.hf.families import bare
from plaintrain.inputs import cache, codebook, fields
from plaintrain.inputs.files import File
from plaintrain.inputs.tokenizer import (
    ALL_FILES,
    Tokenizer,
    is_byte_level,
    save_tokenizer,
    with_image_token,
)
from plaintrain.nn import lora
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say
from plaintrain.trees import Params, ParamSpec, by_path

_FILE_BYTES = 2**31  # A larger model is exported in several files.
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_VISION = "vision.safetensors"  # The tables of the vision codes, where transformers does not look.
# A tied table is saved under any one of its names.
_TIED = [f"{stack}embed_tokens.weight" for stack in ("", "encoder.", "decoder.")]
_TIED += ["shared.weight", "wte.weight", "lm_head.weight"]


@dataclass(frozen=True)
class _Part:
    """One layer's or expert's share of a parameter of ours."""

    path: str
    outer: tuple[int, ...]
    shape: tuple[int, ...]
    transposed: bool
    kernel: int = 0

    def their_shape(self, parts: int = 1) -> tuple[int, ...]:
        """Of the tensor that has so many of these side by side."""
        *rows, columns = self.shape
        if self.kernel:
            return columns, rows[0] // self.kernel**2, self.kernel, self.kernel
        shape = (*rows, columns * parts)
        return shape[::-1] if self.transposed else shape


def exported_type(cfg: ModelConfig, params: Params | None = None) -> str:
    """Return the type in transformers that computes what model.py does, or else "plaintrain".

    An edit may take effect only on trained weights, so pass `params` if there are any.
    """
    kind = families.model_type(cfg)
    if kind == "plaintrain" or not edits.is_edited():
        return kind
    try:
        _parts(cfg, kind)
    except KeyError:  # transformers has no name for a new weight.
        return "plaintrain"
    if not fingerprint.matches_transformers(cfg):
        return "plaintrain"
    base_params = lora.without_adapters(params or {})
    if params and not fingerprint.matches_transformers_on(base_params, lora.base(cfg), _fetch):
        return "plaintrain"
    return kind


def _with_columns(spec: ParamSpec) -> ParamSpec:
    """A scalar parameter is stored as a vector of one number."""
    return replace(spec, shape=(*spec.shape, 1)) if len(spec.shape) == spec.outer_axes else spec


def _parts(cfg: ModelConfig, kind: str, skip_unnamed: bool = False) -> dict[str, list[_Part]]:
    """For each tensor of theirs, the parts that lie in it side by side: one, or GPT-2's q, k, v."""
    family = families.FAMILIES.get(kind)
    cfg = replace(cfg, biases=True) if family and family.has_biases else cfg
    tensors = defaultdict(list)
    table = by_path(param_table(lora.base(cfg)))
    for path in sorted(table, key=lambda path: path.replace(".q.", ".a.")):  # q before k and v
        spec = _with_columns(table[path])
        kernel = spec.kernel if family else 0
        transposed = kernel > 0 or (spec.role == "matrix" and bool(family and family.transposed))
        for outer in np.ndindex(spec.shape[: spec.outer_axes]):
            part = _Part(path, outer, spec.shape[spec.outer_axes :], transposed, kernel)
            with suppress(KeyError) if skip_unnamed else nullcontext():
                tensors[families.weight_name(kind, path, outer)].append(part)
    return tensors


# --- In ---


def find_model(name: str, *, weights: bool = True) -> Path:
    """The folder of a model or an adapter, given by that, by its run or by its hub name."""
    files = ["*config.json", *ALL_FILES, codebook.FILE, adapters.WEIGHTS, adapters.BASE]
    root = hub.model_folder(name, files)
    folder = next((f for f in (root, root / "model") if (f / "config.json").is_file()), None)
    if folder is None and (root / adapters.CONFIG).is_file():
        base_of(root, weights=weights)
        return root
    if folder is None:
        raise UserError(
            f"{name} has no config.json; give a Hugging Face model or a run that has a checkpoint."
        )
    if weights and not Path(name).expanduser().is_dir():
        load_config(
            folder, verify=False
        )  # What we cannot compute is refused before its weights are fetched.
        root = hub.model_folder(name, [*files, "model*.safetensors*", _VISION])
        has_none = not any(root.rglob("model*.safetensors")) and not storage.in_bucket(name)
        if has_none and (other := hub.converted(name)):
            raise UserError(
                f"{name} has no safetensors, and pickled weights are never opened. Give {other} "
                "instead, which is the hub's own conversion."
            )
    return folder


def wrong_base(folder: Path, problem: str) -> UserError:
    """Return the error for an adapter whose base model is missing or has changed."""
    return UserError(
        f"the adapter in {folder} needs its base, but {problem.rstrip('.')}. Put the base's folder "
        f"or hub name into {folder / adapters.CONFIG}, as base_model_name_or_path. A LoRA run also "
        "has the merged weights in its model/ folder."
    )


def base_name(folder: Path) -> str:
    """Return the name of the model that the adapter in `folder` is for."""
    settings = fields.read_object(folder / adapters.CONFIG)
    name = str(settings.get("base_model_name_or_path"))
    places = [folder, Path(name)]
    if Path(name).name == adapters.BASE_COPY:  # This base is a part of the adapter's own run.
        places.insert(1, folder.parent / adapters.BASE_COPY)
    for place in places:
        if (place / "config.json").is_file():
            return str(place.resolve())
    if Path(name, adapters.CONFIG).exists():
        raise UserError(f"{name} is another adapter, which must be merged first")
    return f"{name}@{settings['revision']}" if settings.get("revision") else name


def base_of(folder: Path, *, weights: bool = False) -> Path:
    """The folder with the config.json: `folder` itself, unless it has only an adapter."""
    if (folder / "config.json").is_file() or not (folder / adapters.CONFIG).is_file():
        return folder
    try:
        return find_model(base_name(folder), weights=weights)
    except UserError as error:
        raise wrong_base(folder, str(error)) from error


def _verify(folder: Path, theirs: dict[str, Any], cfg: ModelConfig) -> None:
    """Raise unless this code computes the model whose config.json is `theirs`."""
    if theirs["model_type"] != "plaintrain":
        is_computed = fingerprint.matches_transformers(cfg)
    elif "fingerprint" not in theirs:  # An earlier release noted only whether the code was edited.
        is_computed = not theirs.get("edited") or exported_type(cfg) == "plaintrain"
    elif theirs.get("edited") and not edits.is_edited():  # It may differ only on its own weights.
        is_computed = False
    else:
        is_computed = fingerprint.are_equal(fingerprint.of_this_code(cfg), theirs["fingerprint"])
    if not is_computed:
        fingerprint.refuse(str(folder))


def load_config(
    folder: Path, recipe: ModelConfig | None = None, *, verify: bool = True, adapted: bool = True
) -> ModelConfig:
    """Return the architecture in `folder`, with the training settings of `recipe`.

    With `verify`, it is an error if this code would compute a different model from its weights.
    """
    path, beside = (base := base_of(folder)) / "config.json", ""
    theirs = fields.read_object(path)
    if theirs.get("model_type") == "florence2":
        nested = fields.read_object(base / "processor_config.json").get("image_processor")
        theirs["image_processor"] = nested or fields.read_object(base / "preprocessor_config.json")
        beside = " or its processor's"
    try:
        cfg = families.read_config(theirs, recipe or ModelConfig())
    except UserError as error:
        raise UserError(f"{path}{beside} {error}; choose another model.") from error
    if verify:
        _verify(folder, theirs, cfg)
    if cfg.tie_embeddings and not cfg.encoder_layers:  # A head that was trained apart stays so.
        with suppress(UserError), _open_weights(folder, adapted) as tensors:
            cfg = replace(cfg, tie_embeddings=_are_tied(tensors))
    return cfg


def load_generation(folder: Path) -> dict[str, Any]:
    """The model's own settings for generating, under transformers' keys."""
    general = fields.read_object((base := base_of(folder)) / "config.json")
    own = (fields.read_object(each / "generation_config.json") for each in (folder, base))
    theirs = {"eos_token_id": general.get("eos_token_id")} | next(filter(None, own), general)
    parsing = fields.read_object(base / "processor_config.json").get(florence.PARSING)
    return generation_config.read_generation(theirs) | (
        {florence.PARSING: parsing} if parsing else {}
    )


class _OnDisk:
    """A tensor in a file. Only what is sliced out of it is read."""

    def __init__(self, file: Any, name: str) -> None:
        self._slice = file.get_slice(name)
        self.shape = tuple(self._slice.get_shape())

    def __getitem__(self, index: Any) -> np.ndarray:
        if (dtype := self._slice.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"it has weights of the type {dtype}, which is a quantised one")
        return self._slice[index]


def _weight_files(folder: Path) -> list[Path]:
    files = [folder / _WHOLE]
    if not files[0].exists():
        files = sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are never opened: "
            "have huggingface.co/spaces/safetensors/convert make some, or call save_pretrained."
        )
    try:
        if files != [folder / _WHOLE] and (folder / _INDEX).exists():
            names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
            files = [folder / Path(name).name for name in sorted(set(names))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder / _INDEX} is damaged ({error!r}); replace it.") from error
    return files + ([folder / _VISION] if (folder / _VISION).exists() else [])


@contextmanager
def _open_weights(folder: Path, adapted: bool = True) -> Iterator[dict[str, Any]]:
    """Every tensor in `folder`, from one safetensors file or from several, with its adapter."""
    files = _weight_files(base_of(folder))
    adapter = adapters.read(folder) if adapted else None
    expected = adapters.read_base(folder) if adapter else None
    if expected and expected != weights_digest(Config(), folder, adapted=False):
        raise wrong_base(folder, f"{base_of(folder)} has other weights")
    try:
        with ExitStack() as stack:
            opened = [stack.enter_context(safetensors.safe_open(f, "numpy")) for f in files]
            tensors = {bare(n): _OnDisk(file, n) for file in opened for n in file.offset_keys()}
            if adapter:
                tied = [tensors[name] for name in _TIED if name in tensors]
                names = _TIED * (tied != [] and _are_tied(tensors))
                tensors = dict.fromkeys(names, *tied[:1]) | tensors
                tensors = adapters.applied(adapter, tensors, names)
            yield tensors
    except (UserError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise UserError(f"the model in {folder} does not load: {error}. Choose another.") from error


def _are_tied(tensors: Mapping[str, Any]) -> bool:
    tables = list({id(tensors[name]): tensors[name] for name in _TIED if name in tensors}.values())
    return all(np.array_equal(tables[0][:], table[:]) for table in tables[1:])


def _sources(tensors: Mapping[str, Any], cfg: ModelConfig) -> dict[tuple, tuple[Any, _Part, int]]:
    """For each path and layer of ours: the tensor, the part, and its first column there."""
    tensors = {bare(name): tensor for name, tensor in tensors.items()}
    if "final_logits_bias" in tensors and np.any(tensors["final_logits_bias"][:]):
        raise UserError("its final_logits_bias is not zero, and plaintrain's head has no bias")
    frames = tensors.get(bare(florence.FRAME_POSITIONS))
    if frames is not None and not np.array_equal(frames[:1], florence.frame_positions(cfg)[:1]):
        raise UserError(f"its {florence.FRAME_POSITIONS} is not the sinusoid")
    if cfg.tie_embeddings and (tied := [tensors[name] for name in _TIED if name in tensors]):
        if not _are_tied(tensors):
            raise UserError("its embeddings and its head differ, and config.json ties them")
        tensors |= dict.fromkeys(_TIED, tied[0])

    sources = {}
    try:  # Only our own type calls the embedding so.
        kind = "plaintrain" if "embed" in tensors else families.model_type(cfg)
        wanted = _parts(cfg, kind, skip_unnamed=fingerprint.is_overridden())
    except KeyError as error:
        raise UserError(f"it has no weight for model.py's {error}") from error
    for name, parts in wanted.items():
        tensor = tensors.get(bare(name))
        if tensor is None and fingerprint.is_overridden():
            continue
        if tensor is None:
            raise UserError(f"it has no weight {bare(name)}")
        if tensor.shape != parts[0].their_shape(len(parts)):
            raise UserError(f"{bare(name)} has the shape {tensor.shape}, against config.json")
        if parts[0].kernel:
            tensor = tensor[:].reshape(tensor.shape[0], -1)
        for number, part in enumerate(parts):
            sources[part.path, part.outer] = (tensor, part, number * part.shape[-1])
    return sources


def _read(sources: dict, path: str, spec: ParamSpec, index: tuple[slice, ...]) -> np.ndarray:
    """The block `index` of our parameter `path`. It spans all layers and experts."""
    if (stored := _with_columns(spec)) is not spec:
        return _read(sources, path, stored, (*index, slice(None)))[..., 0]
    outers = spec.shape[: spec.outer_axes]
    index = tuple(slice(*part.indices(size)) for part, size in zip(index, spec.shape, strict=True))
    *rows, columns = index[len(outers) :]
    block = np.empty([*outers, *(part.stop - part.start for part in (*rows, columns))], spec.dtype)
    for outer in np.ndindex(outers):
        tensor, part, first = sources[path, outer]
        inner = (*rows, slice(first + columns.start, first + columns.stop))
        block[outer] = tensor[inner[::-1]].T if part.transposed else tensor[inner]
    return block


def _initialized(cfg: ModelConfig, path: str) -> np.ndarray:
    """Return the initial value of a weight that an edit has added to the model."""
    say(f"The model has no {path}, so that weight is freshly initialized.", aside=True)
    return np.asarray(jax.jit(lambda: by_path(init_params(cfg, jax.random.key(0)))[path])())


def from_transformers(
    tensors: Mapping[str, np.ndarray], cfg: ModelConfig, shardings: Params | None = None
) -> Params:
    """Our parameters from a state dict: in numpy, or straight in their `shardings`."""
    sources = _sources(tensors, cfg)
    table = lora.without_adapters(param_table(cfg))
    targets = by_path(shardings or {})
    params: list[Any] = []
    loaded = {path for path, _ in sources}
    for path, spec in by_path(table).items():
        read: Callable = partial(_read, sources, path, spec)
        if path not in loaded:
            read = _initialized(cfg, path).__getitem__
        if shardings:
            params.append(jax.make_array_from_callback(spec.shape, targets[path], read))
        else:
            params.append(read((slice(None),) * len(spec.shape)))
    return jax.tree.unflatten(jax.tree.structure(table), params)


def load_params(
    folder: Path, cfg: ModelConfig, shardings: Params | None = None, *, adapted: bool = True
) -> Params:
    """The weights in `folder`. With `shardings`, each host reads only its devices' shards."""
    with _open_weights(folder, adapted) as tensors:
        return from_transformers(tensors, cfg, shardings)


def load_head(folder: Path, cfg: ModelConfig) -> np.ndarray:
    """Only the table that logits come from."""
    with _open_weights(folder) as tensors:
        path = "embed" if cfg.tie_embeddings else "head"
        return _sources(tensors, replace(cfg, vision_codes=0))[path, ()][0][:].astype("f4")


def files_digest(cfg: Config, folder: Path, adapted: bool) -> str:
    """Hash the files that hold the weights of the model in `folder`."""
    files = _weight_files(base_of(folder))
    if adapted and (folder / adapters.CONFIG).exists():
        files += [folder / adapters.WEIGHTS, folder / adapters.CONFIG]
    try:
        return cache.digest([cache.file_hash(cfg, File(file)) for file in files])
    except FileNotFoundError as error:
        raise UserError(f"the model in {folder} does not load: {error}. Choose another.") from error


def digest_of_checksums(checksums: dict[str, Any]) -> str:
    """Hash each parameter's checksum. Zeros do not count, since an export may add zero biases."""
    return cache.digest(sorted((path, value) for path, value in checksums.items() if value))


def weights_digest(cfg: Config, folder: Path, *, adapted: bool = True) -> str:
    """Hash the weights in `folder`, with the same result for any files and for their checkpoint."""

    def compute() -> str:
        net = load_config(folder, verify=False, adapted=adapted)
        table = by_path(param_table(net))
        checksums: dict[str, int] = defaultdict(int)
        with _open_weights(folder, adapted) as tensors:
            for (path, outer), (tensor, part, first) in _sources(tensors, net).items():
                columns = slice(first, first + part.shape[-1])
                index = (*(slice(size) for size in part.shape[:-1]), columns)
                block = tensor[index[::-1]].T if part.transposed else tensor[index]
                block = block.reshape(table[path].shape[len(outer) :])
                checksums[path] = (
                    checksums[path] + checkpoint.checksum_of_part(block, outer)
                ) % 2**32
        return digest_of_checksums(checksums)

    return cache.noted(cfg, f"weights-{files_digest(cfg, folder, adapted)}", compute, share=False)


# --- Out ---


def _fetch(param: Any, outer: tuple[int, ...]) -> np.ndarray:
    """One layer or expert on this host. All hosts call this together."""
    if not isinstance(param, jax.Array) or param.is_fully_replicated:
        return np.asarray(param)[outer]
    whole = NamedSharding(param.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
    return np.asarray(jax.jit(operator.getitem, out_shardings=whole)(param, outer))


def _adapter(params: dict[str, Any], cfg: ModelConfig, part: _Part) -> list[np.ndarray]:
    """A and B, if `part` has them."""
    *branch, name, leaf = ["", *part.path.split(".")]
    if leaf != "weight" or (b := ".".join([*branch[1:], name, "lora_b"])) not in params:
        return []
    a = ".".join([*branch[1:], lora.owner(cfg, name), "lora_a"])
    return [_fetch(params[path], part.outer) for path in (a, b)]


def _tensor(params: dict[str, Any], cfg: ModelConfig, parts: list[_Part]) -> np.ndarray:
    """A tensor of theirs, with its adapters. A bias that our model lacks is zeros."""

    def merged(part: _Part) -> np.ndarray:
        if part.path not in params:
            return np.zeros(part.shape)
        W = np.atleast_1d(_fetch(params[part.path], part.outer)).astype(np.float32)
        return W + lora.scale(cfg) * AB[0] @ AB[1] if (AB := _adapter(params, cfg, part)) else W

    joined = np.concatenate(list(map(merged, parts)), axis=-1, dtype=np.float32)
    # safetensors would write a transposed view's memory as it lies.
    joined = np.ascontiguousarray(joined.T if parts[0].transposed else joined)
    return joined.reshape(parts[0].their_shape(len(parts)))


def export(
    folder: Path,
    params: Params,
    cfg: ModelConfig,
    tokenizer: Tokenizer,
    generation: dict[str, Any] | None = None,
    book: codebook.Book | None = None,
    base_config: dict[str, Any] | None = None,
) -> str:
    """Write a folder that transformers loads, and return its model type. All hosts call this.

    Files are replaced one by one, so any that the user has added stay. The export inherits the
    `generation` settings and the `base_config` of the model that training began with.
    """
    kind = exported_type(cfg, params)
    if kind == "qwen2" and not is_byte_level(tokenizer):
        # transformers would take it for Qwen's. A LLaMA computes the same, with zeros for biases.
        cfg = replace(cfg, biases=True, qkv_biases=False)
        kind = families.model_type(cfg)
    family = families.FAMILIES.get(kind)
    params, parts = by_path(lora.with_rows(params)), _parts(cfg, kind)
    constants = family.constants(cfg) if family else {}
    sizes = {name: 4 * sum(math.prod(part.shape) for part in parts[name]) for name in parts}
    sizes |= {name: tensor.nbytes for name, tensor in constants.items()}
    vision = {name: sizes.pop(name) for name in parts if name.startswith("vision_")}
    split = split_state_dict_into_shards_factory(
        sizes,
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    files = split.filename_to_tensors
    if hosts.is_first() and (len(files) > 1 or vision):
        (folder / "config.json").unlink(missing_ok=True)  # Half old and half new, it must not load.
    for file, names in (files | ({_VISION: list(vision)} if vision else {})).items():
        tensors = {
            name: _tensor(params, cfg, parts[name]) if name in parts else constants[name]
            for name in names
        }
        if hosts.is_first():
            storage.write(folder / file, safetensors.numpy.save(tensors, {"format": "pt"}))

    if cfg.image_size:
        tokenizer = with_image_token(tokenizer)
    max_length = min(tokenizer.max_length or cfg.max_positions, cfg.max_positions)
    tokenizer = replace(tokenizer, max_length=max_length)
    documents = families.write_configs(cfg, tokenizer, kind)
    if base_config and base_config.get("model_type") == kind:
        documents["config.json"] = families.inheritable(base_config) | documents["config.json"]
    generation = generation_config.inheriting(documents["generation_config.json"], generation or {})
    if parsing := generation.pop(florence.PARSING, None):
        documents["processor_config.json"][florence.PARSING] = parsing
    documents["generation_config.json"] = generation
    documents["config.json"]["eos_token_id"] = generation["eos_token_id"]
    if kind == "plaintrain":  # For the other types, transformers defines what the model computes.
        documents["config.json"]["fingerprint"] = fingerprint.of_this_code(cfg)
        documents["config.json"]["edited"] = families.model_type(cfg) != kind
    if len(files) > 1:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        documents = {_INDEX: index} | documents
    with hosts.failing_together():
        if hosts.is_first():
            if len(files) > 1:  # A loader would prefer it.
                (folder / _WHOLE).unlink(missing_ok=True)
            save_tokenizer(tokenizer, folder)
            if book:
                codebook.save(book, folder)
            for name, content in documents.items():
                storage.write(folder / name, json.dumps(content, indent=2))
    return kind


def export_adapters(
    folder: Path,
    params: Params,
    cfg: ModelConfig,
    base: str | None,
    revision: str | None = None,
    earlier: adapters.Adapter | None = None,
) -> None:
    """Those in `params`, for the model named `base`. All hosts call this, and the first writes.

    Where the run began with an `earlier` adapter on that model, this one has both.
    """
    params, kind, pairs, others = by_path(lora.with_rows(params)), exported_type(cfg), {}, {}
    for name, parts in _parts(cfg, kind).items():
        if found := list(filter(None, each := [_adapter(params, cfg, p) for p in parts])):
            # Matrices that lie side by side share their A. One without an adapter gets a B of 0.
            none = np.zeros_like(found[0][1])
            A, B = found[0][0], np.concatenate([pair[1] if pair else none for pair in each], -1)
            pairs[name.removesuffix(".weight") + ".lora_{}.weight"] = A.T, lora.scale(cfg) * B.T
    modules = [key.partition(".lora_")[0] for key in pairs]
    # Where an image encoder may have matrices of the same names, only whole names are safe.
    names = modules if cfg.image_size else [module.rpartition(".")[2] for module in modules]
    if kind in ("gpt2", "plaintrain"):  # There, the last word is not enough.
        names = [".".join(module.split(".")[-2:]) for module in modules]
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if cfg.encoder_layers else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_alpha or cfg.lora_rank,
        "target_modules": sorted(set(names)),
        "fan_in_fan_out": kind == "gpt2",
    }
    if ids := list(cfg.lora_tokens):
        path = "embed" if cfg.tie_embeddings else "head"
        module = families.weight_name(kind, path, ()).removesuffix(".weight")
        others[module + adapters.ROWS] = _fetch(params[path], ())[ids].astype(np.float32)
        settings["trainable_token_indices"] = ids if cfg.tie_embeddings else {module: ids}
    adapter = adapters.Adapter(pairs, others, settings)
    with hosts.failing_together():
        if hosts.is_first():
            adapters.write(folder, adapters.on_top(earlier, adapter) if earlier else adapter)
