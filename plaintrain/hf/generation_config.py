"""The keys of generation_config.json that are read, and passed on to an export."""

from typing import Any

from plaintrain.hf.families import section

# Their keys, and our names for them. Whether to sample and the EOS ids come beside these.
GENERATION = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "forced_bos_token_id": "forced_bos",
    "forced_eos_token_id": "forced_eos",
    **{key: key for key in ("temperature", "top_k", "top_p", "length_penalty", "early_stopping")},
    "repetition_penalty": "repetition_penalty",
    **{key: key for key in ("max_new_tokens", "min_new_tokens", "max_length", "min_length")},
}
# What generate.py does not do, with the value that asks for nothing.
UNAPPLIED = {
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "min_p": 0,
}


def inheriting(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Our `own` settings for generating, over those `given`. A decoder keeps every EOS id."""
    ends = given.get("eos_token_id", [])
    ends = [*(ends if isinstance(ends, list) else [ends]), own["eos_token_id"]]
    if len(set(ends)) == 1 or "decoder_start_token_id" in own:
        return given | own
    return given | own | {"eos_token_id": list(dict.fromkeys(ends))}


def read_generation(theirs: dict[str, Any]) -> dict[str, Any]:
    """The settings for generating that a generation_config.json or a config.json has."""
    keys = [*GENERATION, *UNAPPLIED, "do_sample", "eos_token_id"]
    theirs = section(theirs, "text_config") | {k: v for k, v in theirs.items() if v is not None}
    return {key: theirs[key] for key in keys if theirs.get(key) not in (None, UNAPPLIED.get(key))}
