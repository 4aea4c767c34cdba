"""Small audio clips of noise, as the model's own feature extractor lays them out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

from sp_train.models.sharding import accepts, argument_names
from sp_train.verify.images import Form, Noise, Pixels

# An extractor's settings that its tower must share, and the tower's names for them.
SHARED = {"feature_size": "num_mel_bins", "samples_per_token": "samples_per_token"}


def audio_forms(model: PreTrainedModel) -> Iterator[Form]:
    """That of its feature extractor, if it has one that can be fitted to the shrunken tower."""
    with suppress(Exception):
        yield partial(_extracted, model, fitted_extractor(model.config))


def fitted_extractor(config: PreTrainedConfig) -> Any:
    extractor, tower = _extractor(config), config.audio_config
    settings = extractor.to_dict()
    settings |= {name: getattr(tower, other) for name, other in SHARED.items() if hasattr(tower, other)}
    if "chunk_length" in settings and (positions := getattr(tower, "max_source_positions", None)):
        # Whisper's tower has a position for every two frames of a window of so many seconds.
        settings["chunk_length"] = 2 * positions * extractor.hop_length // extractor.sampling_rate
    return type(extractor).from_dict(settings)


def _extractor(config: PreTrainedConfig) -> Any:
    """The one saved with the model, if it is on this machine. Otherwise that of its type, its family or its tower."""
    with suppress(OSError, ValueError):
        if config.name_or_path:
            auto = transformers.AutoFeatureExtractor
            return auto.from_pretrained(config.name_or_path, local_files_only=True, trust_remote_code=False)
    types = config.model_type, type(config).__module__.split(".")[-2], config.audio_config.model_type
    return getattr(transformers, next(filter(None, map(FEATURE_EXTRACTOR_MAPPING_NAMES.get, types))))()


def _extracted(model: PreTrainedModel, extractor: Any, rows: Sequence[Sequence[Noise]]) -> Pixels:
    """A clip lasts `height` quarters and `width` hundredths of a second."""
    rate = extractor.sampling_rate
    clips = [(one.values(rate * (25 * one.height + one.width) // 100) - 0.5).numpy() for row in rows for one in row]
    settings = {"padding": "longest", "truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
    made = dict(extractor(clips, sampling_rate=rate, **settings))
    if "attention_mask" in made:  # the processor would rename it, since the text's has that name
        names = (x for x in argument_names(type(model)) if x.endswith("mask") and x.startswith(("input_", "feature")))
        made[next(names)] = made.pop("attention_mask")
    return {name: value for name, value in made.items() if accepts(model, name)}
