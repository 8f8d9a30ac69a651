"""What generation_config.json asks for, and what adamk leaves out of it."""

import json
from collections.abc import Mapping
from typing import Any

from adamk.checkpoint.files import Files
from adamk.errors import InputError

_FILE = "generation_config.json"

# These change what transformers gives even without sampling. Each has the value, beside null, that does nothing.
_NEUTRAL: Mapping[str, object] = {
    "bad_words_ids": [], "begin_suppress_tokens": [], "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None, "forced_bos_token_id": None,
    "forced_eos_token_id": None, "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0,
    "num_beams": 1, "penalty_alpha": 0, "repetition_penalty": 1, "sequence_bias": [], "stop_strings": [],
    "suppress_tokens": [], "watermarking_config": None,
}  # fmt: skip
_SAMPLING_NEUTRAL = {**_NEUTRAL, "epsilon_cutoff": 0, "eta_cutoff": 0, "typical_p": 1}
_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def generation_notes(files: Files) -> tuple[str, ...]:
    """For greedy decoding."""
    if not (unapplied := _set_in(files, _NEUTRAL)):
        return ()
    return (
        f"{_FILE} sets {unapplied}, which adamk does not apply: it takes the likeliest token. "
        "transformers' generate applies that even without sampling, so its text can differ.",
    )


def sampling_defaults(files: Files) -> dict[str, Any]:
    """The settings that a server takes for a request which does not give them."""
    settings = _settings(files)
    defaults = {key: settings[key] for key in _DEFAULTS if settings.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in ((int,) if key == "top_k" else (int, float)):
            kind = "a whole number" if key == "top_k" else "a number"
            raise InputError(f"{files.label}/{_FILE}: {key} must be {kind}, not {json.dumps(value)}.")
    return defaults


def is_greedy_by_default(files: Files) -> bool:
    """transformers then ignores the file's temperature, which still applies to a request that asks to sample."""
    if not isinstance(samples := _settings(files).get("do_sample"), bool | None):
        raise InputError(f"{files.label}/{_FILE}: do_sample must be true or false, not {json.dumps(samples)}.")
    return samples is False


def sampling_notes(files: Files) -> tuple[str, ...]:
    """For a server, in place of `generation_notes`."""
    notes = []
    if defaults := sampling_defaults(files):
        listed = ", ".join(f"{key} {value}" for key, value in defaults.items())
        notes.append(f"Requests take their defaults from {_FILE}: {listed}.")
    if is_greedy_by_default(files):
        notes.append(f"{_FILE} has do_sample false, so a request is greedy unless it sets temperature, top_k or top_p.")
    if unapplied := _set_in(files, {key: value for key, value in _SAMPLING_NEUTRAL.items() if key not in _DEFAULTS}):
        notes.append(f"{_FILE} sets {unapplied}, which adamk does not apply, so transformers' text can differ.")
    return tuple(notes)


def _settings(files: Files) -> Mapping[str, Any]:
    return files.json(_FILE) if _FILE in files.names else {}


def _set_in(files: Files, neutrals: Mapping[str, object]) -> str:
    settings = _settings(files)
    return ", ".join(
        f"{key} ({json.dumps(value)})" if isinstance(value, int | float) else key
        for key, neutral in neutrals.items()
        if (value := settings.get(key)) not in (None, neutral)
    )
