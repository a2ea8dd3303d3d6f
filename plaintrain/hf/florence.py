"""Describe Florence-2's additions to BART for transformers: weight names, processor and prompts."""

import math
from typing import Any

import numpy as np

from plaintrain.settings import ModelConfig, UserError

IMAGE_TOKEN = "<image>"

# For each of our settings: its key in vision_config, and transformers' default for that key.
VISION_KEYS: dict[str, tuple[str, Any]] = {
    "image_widths": ("embed_dim", [128, 256, 512, 1024]),
    "image_depths": ("depths", [1, 1, 9, 1]),
    "image_heads": ("num_heads", [4, 8, 16, 32]),
    "image_groups": ("num_groups", [4, 8, 16, 32]),
    "image_kernels": ("patch_size", [7, 3, 3, 3]),
    "image_strides": ("patch_stride", [4, 2, 2, 2]),
    "image_paddings": ("patch_padding", [3, 1, 1, 1]),
    "image_window": ("window_size", 12),
    "image_positions": ("max_position_embeddings", 50),
}
# transformers has options for these, and we support only these values, which are its defaults.
FIXED = {"in_channels": 3, "mlp_ratio": 4.0, "qkv_bias": True, "activation_function": "gelu"}
FIXED_PROCESSING = {
    "do_resize": True,
    "resample": 3,  # bicubic
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
# transformers stores this table beside the weights. An image uses only its first row.
FRAME_POSITIONS = "model.multi_modal_projector.visual_temporal_embed.pos_idx_to_embed"
_FRAMES = 100
# The processor parses a kind of answer only if it finds settings for that kind under this key.
PARSING = "post_processor_config"
_ANSWERS = ["pure_text", "ocr", "phrase_grounding", "bboxes", "polygons"]
_ANSWERS += [f"description_with_{what}" for what in ("bboxes", "polygons", "bboxes_or_polygons")]

# The published models were trained on exactly these sentences. {} is the rest of the prompt.
_TASKS = {
    "<CAPTION>": "What does the image describe?",
    "<DETAILED_CAPTION>": "Describe in detail what is shown in the image.",
    "<MORE_DETAILED_CAPTION>": "Describe with a paragraph what is shown in the image.",
    "<OCR>": "What is the text in the image?",
    "<OCR_WITH_REGION>": "What is the text in the image, with regions?",
    "<OD>": "Locate the objects with category name in the image.",
    "<DENSE_REGION_CAPTION>": "Locate the objects in the image, with their descriptions.",
    "<REGION_PROPOSAL>": "Locate the region proposals in the image.",
    "<CAPTION_TO_PHRASE_GROUNDING>": "Locate the phrases in the caption: {}",
    "<REFERRING_EXPRESSION_SEGMENTATION>": "Locate {} in the image with mask",
    "<REGION_TO_SEGMENTATION>": "What is the polygon mask of region {}",
    "<OPEN_VOCABULARY_DETECTION>": "Locate {} in the image.",
    "<REGION_TO_CATEGORY>": "What is the region {}?",
    "<REGION_TO_DESCRIPTION>": "What does the region {} describe?",
    "<REGION_TO_OCR>": "What text is in the region {}?",
}


def spell_out(prompt: str) -> str:
    """Replace a task's name, such as <CAPTION>, with its sentence. Other prompts are unchanged."""
    for task, sentence in _TASKS.items():
        if task in prompt:
            rest = prompt.replace(task, "").strip()
            if rest and "{}" not in sentence:
                raise UserError(f"the prompt {prompt!r} has more than {task}, which stands alone.")
            return sentence.format(rest)
    return prompt


def frame_positions(cfg: ModelConfig) -> np.ndarray:
    """Return the table FRAME_POSITIONS, whose columns alternate between sines and cosines."""
    pairs = cfg.image_widths[-1] // 2
    angles = np.outer(range(_FRAMES), np.exp(-math.log(10_000) * np.arange(pairs) / pairs))
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(_FRAMES, -1).astype(np.float32)


def vision_config(cfg: ModelConfig) -> dict[str, Any]:
    """Return the vision_config section of config.json."""
    return {
        "model_type": "florence_vision",
        **FIXED,
        **{key: getattr(cfg, name) for name, (key, _) in VISION_KEYS.items()},
        "patch_prenorm": [stage > 0 for stage in range(len(cfg.image_widths))],
        "projection_dim": cfg.width,
        "max_temporal_embeddings": _FRAMES,
        "drop_path_rate": cfg.drop_path,
    }


def processor_configs(cfg: ModelConfig) -> dict[str, dict[str, Any]]:
    """Return the files that make AutoProcessor prepare images and prompts as training did."""
    processor = {"processor_class": "Florence2Processor"}
    size = {"height": cfg.image_size, "width": cfg.image_size}
    images = {
        "image_processor_type": "CLIPImageProcessor",
        "image_seq_length": cfg.image_tokens,
        "image_mean": cfg.image_mean,
        "image_std": cfg.image_std,
        "size": size,
        "crop_size": size,
        "do_center_crop": False,
        "do_convert_rgb": True,
    }
    parsing: dict[str, Any] = {kind: {} for kind in _ANSWERS}
    return {
        "preprocessor_config.json": processor | images | FIXED_PROCESSING,
        "processor_config.json": processor | {"num_additional_image_tokens": 0, PARSING: parsing},
    }


def module_name(parts: list[str], outer: tuple[int, ...]) -> str:
    """Return transformers' module name for the image encoder's parameter at the path `parts`."""
    if parts[0] == "image_projector":
        modules = {
            "rows": "image_position_embed.row_embeddings",
            "columns": "image_position_embed.column_embeddings",
            "out": "image_projection",
            "norm": "image_proj_norm",
        }
        return f"model.multi_modal_projector.{modules[parts[1]]}"
    stage = parts[0].removeprefix("image_stage_")
    if parts[1] != "layers":
        return f"model.vision_tower.convs.{stage}.{parts[1]}"
    kind, sublayer, part = parts[2:5]
    attention = "window_attn" if kind == "spatial" else "channel_attn"
    modules = {"qkv": f"{attention}.qkv", "out": f"{attention}.proj"}
    modules |= {"up": "ffn.fc1", "down": "ffn.fc2"}
    module = modules.get(part, part + ("1" if sublayer == "attention" else "2"))
    return f"model.vision_tower.blocks.{stage}.{outer[0]}.{kind}_block.{module}"
