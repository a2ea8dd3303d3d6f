"""Read the supported keys of generation_config.json, and pass them on to an export."""

from typing import Any

from plaintrain.hf.families import section

# transformers' keys, and our name for each. do_sample and eos_token_id are handled separately.
GENERATION = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "forced_bos_token_id": "forced_bos",
    "forced_eos_token_id": "forced_eos",
    **{key: key for key in ("temperature", "top_k", "top_p", "length_penalty", "early_stopping")},
    "repetition_penalty": "repetition_penalty",
    **{key: key for key in ("max_new_tokens", "min_new_tokens", "max_length", "min_length")},
}
# The keys that generate.py does not implement, each with the value that turns it off.
UNAPPLIED = {
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "min_p": 0,
}


def inheriting(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Override the `given` generation settings with our `own`. A decoder keeps every EOS id."""
    eos_ids = given.get("eos_token_id", [])
    if not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    eos_ids = [*eos_ids, own["eos_token_id"]]
    if len(set(eos_ids)) == 1 or "decoder_start_token_id" in own:
        return given | own
    return given | own | {"eos_token_id": list(dict.fromkeys(eos_ids))}


def read_generation(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the generation settings in a generation_config.json or a config.json."""
    keys = [*GENERATION, *UNAPPLIED, "do_sample", "eos_token_id"]
    top_level = {key: value for key, value in hf_config.items() if value is not None}
    given = section(hf_config, "text_config") | top_level
    return {key: given[key] for key in keys if given.get(key) not in (None, UNAPPLIED.get(key))}
