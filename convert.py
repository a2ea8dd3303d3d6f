"""Load models from Hugging Face folders, and export models to them.

transformers stores a separate tensor for each layer and expert, and most matrices as
(outputs, inputs). We stack the layers and experts, and store a matrix as (inputs, outputs). Loading
and exporting both move the weights a part at a time, so no host or device needs room for the whole
model. Weights are read only from safetensors files, so nothing in a folder is executed.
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
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# The embedding and output head of the vision codes go in a file that transformers ignores.
_VISION_FILE = "vision.safetensors"
# A tied embedding may be saved under any of these names.
_TIED = [f"{stack}embed_tokens.weight" for stack in ("", "encoder.", "decoder.")]
_TIED += ["shared.weight", "wte.weight", "lm_head.weight"]


@dataclass(frozen=True)
class _Part:
    """The slice of one of our stacked parameters that belongs to one layer or expert."""

    path: str
    outer: tuple[int, ...]  # the index of the layer, and of the expert
    shape: tuple[int, ...]
    transposed: bool  # whether transformers stores the transpose
    kernel: int = 0  # the kernel size, if this is a convolution

    def hf_shape(self, parts: int = 1) -> tuple[int, ...]:
        """Return the shape of the transformers tensor that concatenates this many `parts`."""
        *rows, columns = self.shape
        if self.kernel:
            return columns, rows[0] // self.kernel**2, self.kernel, self.kernel
        shape = (*rows, columns * parts)
        return shape[::-1] if self.transposed else shape


def exported_type(cfg: ModelConfig, params: Params | None = None) -> str:
    """Return the model type of transformers that computes what model.py does, or "plaintrain".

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
    """Give a scalar parameter a last axis of size 1, since it is stored as a vector."""
    return replace(spec, shape=(*spec.shape, 1)) if len(spec.shape) == spec.outer_axes else spec


def _parts(cfg: ModelConfig, kind: str, skip_unnamed: bool = False) -> dict[str, list[_Part]]:
    """Map the name of each transformers tensor to the parts that it concatenates.

    A tensor has one part, except that GPT-2 concatenates q, k and v.
    """
    family = families.FAMILIES.get(kind)
    if family and family.has_biases:
        cfg = replace(cfg, biases=True)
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


# --- Loading ---


def find_model(name: str, *, weights: bool = True) -> Path:
    """Return the folder of a model or an adapter. `name` is that folder, a run or a hub name."""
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
        # An unsupported architecture raises an error here, before its weights are downloaded.
        load_config(folder, verify=False)
        root = hub.model_folder(name, [*files, "model*.safetensors*", _VISION_FILE])
        lacks_weights = not any(root.rglob("model*.safetensors")) and not storage.in_bucket(name)
        if lacks_weights and (conversion := hub.converted(name)):
            raise UserError(
                f"{name} has no safetensors, and pickled weights are never opened. Give "
                f"{conversion} instead, which is the hub's own conversion."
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
    candidates = [folder, Path(name)]
    if Path(name).name == adapters.BASE_COPY:  # This base is a part of the adapter's own run.
        candidates.insert(1, folder.parent / adapters.BASE_COPY)
    for candidate in candidates:
        if (candidate / "config.json").is_file():
            return str(candidate.resolve())
    if Path(name, adapters.CONFIG).exists():
        raise UserError(f"{name} is another adapter, which must be merged first")
    return f"{name}@{settings['revision']}" if settings.get("revision") else name


def base_of(folder: Path, *, weights: bool = False) -> Path:
    """Return the base model's folder if `folder` holds only an adapter, or else `folder`."""
    if (folder / "config.json").is_file() or not (folder / adapters.CONFIG).is_file():
        return folder
    try:
        return find_model(base_name(folder), weights=weights)
    except UserError as error:
        raise wrong_base(folder, str(error)) from error


def _verify(folder: Path, hf_config: dict[str, Any], cfg: ModelConfig) -> None:
    """Raise unless this code computes the model that `hf_config`, its config.json, describes."""
    if hf_config["model_type"] != "plaintrain":
        is_computed = fingerprint.matches_transformers(cfg)
    elif "fingerprint" not in hf_config:
        # An earlier release recorded only whether the code was edited.
        is_computed = not hf_config.get("edited") or exported_type(cfg) == "plaintrain"
    elif hf_config.get("edited") and not edits.is_edited():
        # The fingerprints may agree, since an edit may take effect only on trained weights.
        is_computed = False
    else:
        is_computed = fingerprint.are_equal(fingerprint.of_this_code(cfg), hf_config["fingerprint"])
    if not is_computed:
        fingerprint.refuse(str(folder))


def load_config(
    folder: Path, recipe: ModelConfig | None = None, *, verify: bool = True, adapted: bool = True
) -> ModelConfig:
    """Return the architecture in `folder`, with the training settings of `recipe`.

    With `verify`, it is an error if this code would compute a different model from its weights.
    """
    base = base_of(folder)
    path = base / "config.json"
    or_processor = ""
    hf_config = fields.read_object(path)
    if hf_config.get("model_type") == "florence2":
        nested = fields.read_object(base / "processor_config.json").get("image_processor")
        processor = nested or fields.read_object(base / "preprocessor_config.json")
        hf_config["image_processor"] = processor
        or_processor = " or its processor's"
    try:
        cfg = families.read_config(hf_config, recipe or ModelConfig())
    except UserError as error:
        raise UserError(f"{path}{or_processor} {error}; choose another model.") from error
    if verify:
        _verify(folder, hf_config, cfg)
    if cfg.tie_embeddings and not cfg.encoder_layers:
        # If the files hold an output head that differs from the embedding, it stays untied.
        with suppress(UserError), _open_weights(folder, adapted) as tensors:
            cfg = replace(cfg, tie_embeddings=_are_tied(tensors))
    return cfg


def load_generation(folder: Path) -> dict[str, Any]:
    """Return the generation settings of the model in `folder`, under transformers' keys."""
    base = base_of(folder)
    hf_config = fields.read_object(base / "config.json")
    # An adapter's generation_config.json wins over its base's, and config.json is the fallback.
    candidates = (fields.read_object(each / "generation_config.json") for each in (folder, base))
    settings = next(filter(None, candidates), hf_config)
    settings = {"eos_token_id": hf_config.get("eos_token_id")} | settings
    parsing = fields.read_object(base / "processor_config.json").get(florence.PARSING)
    generation = generation_config.read_generation(settings)
    if parsing:
        generation[florence.PARSING] = parsing
    return generation


class _OnDisk:
    """A tensor in a safetensors file. Indexing reads only the requested slice."""

    def __init__(self, file: Any, name: str) -> None:
        self._slice = file.get_slice(name)
        self.shape = tuple(self._slice.get_shape())

    def __getitem__(self, index: Any) -> np.ndarray:
        dtype = self._slice.get_dtype()
        if dtype not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"it has quantized weights of the type {dtype}")
        return self._slice[index]


def _weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files of the model in `folder`."""
    files = [folder / _SINGLE_FILE]
    if not files[0].exists():
        files = sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are never opened: "
            "convert them at huggingface.co/spaces/safetensors/convert, or call save_pretrained."
        )
    try:
        if files != [folder / _SINGLE_FILE] and (folder / _INDEX_FILE).exists():
            names = json.loads((folder / _INDEX_FILE).read_bytes())["weight_map"].values()
            files = [folder / Path(name).name for name in sorted(set(names))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{folder / _INDEX_FILE} is damaged ({error!r}); replace it.") from error
    if (folder / _VISION_FILE).exists():
        files.append(folder / _VISION_FILE)
    return files


@contextmanager
def _open_weights(folder: Path, adapted: bool = True) -> Iterator[dict[str, Any]]:
    """Yield the model's tensors by name, unread. With `adapted`, its adapter is merged in."""
    files = _weight_files(base_of(folder))
    adapter = adapters.read(folder) if adapted else None
    base_digest = adapters.read_base(folder) if adapter else None
    if base_digest and base_digest != weights_digest(Config(), folder, adapted=False):
        raise wrong_base(folder, f"{base_of(folder)} has other weights")
    try:
        with ExitStack() as stack:
            opened = [stack.enter_context(safetensors.safe_open(f, "numpy")) for f in files]
            tensors = {bare(n): _OnDisk(file, n) for file in opened for n in file.offset_keys()}
            if adapter:
                tied = [tensors[name] for name in _TIED if name in tensors]
                tied_names = _TIED if tied and _are_tied(tensors) else []
                # The adapter may refer to a tied embedding by a name that the base did not save.
                tensors = dict.fromkeys(tied_names, *tied[:1]) | tensors
                tensors = adapters.applied(adapter, tensors, tied_names)
            yield tensors
    except (UserError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise UserError(f"the model in {folder} does not load: {error}. Choose another.") from error


def _are_tied(tensors: Mapping[str, Any]) -> bool:
    """Return whether all the embeddings and output heads among `tensors` are equal."""
    tables = list({id(tensors[name]): tensors[name] for name in _TIED if name in tensors}.values())
    return all(np.array_equal(tables[0][:], table[:]) for table in tables[1:])


def _sources(tensors: Mapping[str, Any], cfg: ModelConfig) -> dict[tuple, tuple[Any, _Part, int]]:
    """Map each (path, outer index) to its tensor, its `_Part` and the column where it starts."""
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
    try:
        # Only the "plaintrain" type names its embedding "embed".
        kind = "plaintrain" if "embed" in tensors else families.model_type(cfg)
        parts_by_name = _parts(cfg, kind, skip_unnamed=fingerprint.is_overridden())
    except KeyError as error:
        raise UserError(f"it has no weight for model.py's {error}") from error
    for name, parts in parts_by_name.items():
        tensor = tensors.get(bare(name))
        if tensor is None and fingerprint.is_overridden():
            continue
        if tensor is None:
            raise UserError(f"it has no weight {bare(name)}")
        if tensor.shape != parts[0].hf_shape(len(parts)):
            raise UserError(f"{bare(name)} has the shape {tensor.shape}, contrary to config.json")
        if parts[0].kernel:
            tensor = tensor[:].reshape(tensor.shape[0], -1)
        for number, part in enumerate(parts):
            sources[part.path, part.outer] = (tensor, part, number * part.shape[-1])
    return sources


def _read(sources: dict, path: str, spec: ParamSpec, index: tuple[slice, ...]) -> np.ndarray:
    """Read the block `index` of our parameter `path`. The block spans all layers and experts."""
    stored_spec = _with_columns(spec)
    if stored_spec is not spec:
        return _read(sources, path, stored_spec, (*index, slice(None)))[..., 0]
    outer_shape = spec.shape[: spec.outer_axes]
    index = tuple(slice(*axis.indices(size)) for axis, size in zip(index, spec.shape, strict=True))
    *rows, columns = index[len(outer_shape) :]
    inner_shape = [axis.stop - axis.start for axis in (*rows, columns)]
    block = np.empty([*outer_shape, *inner_shape], spec.dtype)
    for outer in np.ndindex(outer_shape):
        tensor, part, offset = sources[path, outer]
        inner = (*rows, slice(offset + columns.start, offset + columns.stop))
        block[outer] = tensor[inner[::-1]].T if part.transposed else tensor[inner]
    return block


def _initialized(cfg: ModelConfig, path: str) -> np.ndarray:
    """Return the initial value of a weight that an edit has added to the model."""
    say(f"The model has no {path}, so that weight is freshly initialized.", aside=True)
    return np.asarray(jax.jit(lambda: by_path(init_params(cfg, jax.random.key(0)))[path])())


def from_transformers(
    tensors: Mapping[str, np.ndarray], cfg: ModelConfig, shardings: Params | None = None
) -> Params:
    """Convert a state dict to our parameters: in numpy, or on the devices given `shardings`."""
    sources = _sources(tensors, cfg)
    table = lora.without_adapters(param_table(cfg))
    sharding_by_path = by_path(shardings or {})
    params: list[Any] = []
    loaded = {path for path, _ in sources}
    for path, spec in by_path(table).items():
        read: Callable = partial(_read, sources, path, spec)
        if path not in loaded:
            read = _initialized(cfg, path).__getitem__
        if shardings:
            params.append(jax.make_array_from_callback(spec.shape, sharding_by_path[path], read))
        else:
            params.append(read((slice(None),) * len(spec.shape)))
    return jax.tree.unflatten(jax.tree.structure(table), params)


def load_params(
    folder: Path, cfg: ModelConfig, shardings: Params | None = None, *, adapted: bool = True
) -> Params:
    """Load the weights in `folder`. With `shardings`, each host reads only its devices' shards."""
    with _open_weights(folder, adapted) as tensors:
        return from_transformers(tensors, cfg, shardings)


def load_head(folder: Path, cfg: ModelConfig) -> np.ndarray:
    """Load only the output head, which is the embedding if the two are tied."""
    with _open_weights(folder) as tensors:
        path = "embed" if cfg.tie_embeddings else "head"
        head, _, _ = _sources(tensors, replace(cfg, vision_codes=0))[path, ()]
        return head[:].astype("f4")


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
    """Hash the weights in `folder`. Any files or checkpoint with these weights hash the same."""

    def compute() -> str:
        model_cfg = load_config(folder, verify=False, adapted=adapted)
        table = by_path(param_table(model_cfg))
        checksums: dict[str, int] = defaultdict(int)
        with _open_weights(folder, adapted) as tensors:
            for (path, outer), (tensor, part, offset) in _sources(tensors, model_cfg).items():
                columns = slice(offset, offset + part.shape[-1])
                index = (*(slice(size) for size in part.shape[:-1]), columns)
                block = tensor[index[::-1]].T if part.transposed else tensor[index]
                block = block.reshape(table[path].shape[len(outer) :])
                checksums[path] += checkpoint.checksum_of_part(block, outer)
                checksums[path] %= 2**32
        return digest_of_checksums(checksums)

    return cache.cached_json(
        cfg, f"weights-{files_digest(cfg, folder, adapted)}", compute, share=False
    )


# --- Exporting ---


def _fetch(param: Any, outer: tuple[int, ...]) -> np.ndarray:
    """Bring one layer or expert of a parameter to this host. All hosts call this together."""
    if not isinstance(param, jax.Array) or param.is_fully_replicated:
        return np.asarray(param)[outer]
    replicated = NamedSharding(param.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
    return np.asarray(jax.jit(operator.getitem, out_shardings=replicated)(param, outer))


def _lora_pair(params: dict[str, Any], cfg: ModelConfig, part: _Part) -> list[np.ndarray]:
    """Return the LoRA matrices [A, B] of `part`, or an empty list if it has no adapter."""
    *parents, name, leaf = ["", *part.path.split(".")]  # The "" lets a path like "embed" unpack.
    b_path = ".".join([*parents[1:], name, "lora_b"])
    if leaf != "weight" or b_path not in params:
        return []
    a_path = ".".join([*parents[1:], lora.owner(cfg, name), "lora_a"])
    return [_fetch(params[path], part.outer) for path in (a_path, b_path)]


def _tensor(params: dict[str, Any], cfg: ModelConfig, parts: list[_Part]) -> np.ndarray:
    """Build one transformers tensor, with LoRA merged in. A bias that our model lacks is zeros."""

    def merged(part: _Part) -> np.ndarray:
        if part.path not in params:
            return np.zeros(part.shape)
        W = np.atleast_1d(_fetch(params[part.path], part.outer)).astype(np.float32)
        if pair := _lora_pair(params, cfg, part):
            A, B = pair
            return W + lora.scale(cfg) * A @ B
        return W

    joined = np.concatenate(list(map(merged, parts)), axis=-1, dtype=np.float32)
    # safetensors writes an array's raw memory, so it would ignore the transpose of a view.
    joined = np.ascontiguousarray(joined.T if parts[0].transposed else joined)
    return joined.reshape(parts[0].hf_shape(len(parts)))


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
        # For a qwen2, transformers would treat this tokenizer as Qwen's. Export a LLaMA instead,
        # which computes the same function when its extra biases are zeros.
        cfg = replace(cfg, biases=True, qkv_biases=False)
        kind = families.model_type(cfg)
    family = families.FAMILIES.get(kind)
    params = by_path(lora.with_trained_tokens(params))
    parts = _parts(cfg, kind)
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
        # The folder must not load while it holds a mix of old and new weight files.
        (folder / "config.json").unlink(missing_ok=True)
    for file, names in (files | ({_VISION_FILE: list(vision)} if vision else {})).items():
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
    configs = families.write_configs(cfg, tokenizer, kind)
    if base_config and base_config.get("model_type") == kind:
        configs["config.json"] = families.inheritable(base_config) | configs["config.json"]
    generation = generation_config.inheriting(configs["generation_config.json"], generation or {})
    if parsing := generation.pop(florence.PARSING, None):
        configs["processor_config.json"][florence.PARSING] = parsing
    configs["generation_config.json"] = generation
    configs["config.json"]["eos_token_id"] = generation["eos_token_id"]
    if kind == "plaintrain":  # For the other types, transformers defines what the model computes.
        configs["config.json"]["fingerprint"] = fingerprint.of_this_code(cfg)
        configs["config.json"]["edited"] = families.model_type(cfg) != kind
    if len(files) > 1:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        configs = {_INDEX_FILE: index} | configs
    with hosts.failing_together():
        if hosts.is_first():
            if len(files) > 1:  # A loader would prefer an old single file to the new shards.
                (folder / _SINGLE_FILE).unlink(missing_ok=True)
            save_tokenizer(tokenizer, folder)
            if book:
                codebook.save(book, folder)
            for name, content in configs.items():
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
    """Write the LoRA weights in `params` as a peft adapter for the model named `base`.

    If the run began with an `earlier` adapter on that model, the export combines both adapters.
    All hosts call this, and the first host writes.
    """
    params = by_path(lora.with_trained_tokens(params))
    kind = exported_type(cfg)
    pairs = {}
    others = {}
    for name, parts in _parts(cfg, kind).items():
        part_pairs = [_lora_pair(params, cfg, part) for part in parts]
        if any(part_pairs):
            # Concatenated matrices share their A. A matrix without an adapter gets a B of zeros.
            A, first_B = next(filter(None, part_pairs))
            zeros = np.zeros_like(first_B)
            B = np.concatenate([pair[1] if pair else zeros for pair in part_pairs], -1)
            pairs[name.removesuffix(".weight") + ".lora_{}.weight"] = A.T, lora.scale(cfg) * B.T
    modules = [key.partition(".lora_")[0] for key in pairs]
    # An image encoder may have matrices with the same short names, so it needs the full names.
    names = modules if cfg.image_size else [module.rpartition(".")[2] for module in modules]
    if kind in ("gpt2", "plaintrain"):  # In these types, the last word of a name is ambiguous.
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
            adapters.write(folder, adapters.combine(earlier, adapter) if earlier else adapter)
