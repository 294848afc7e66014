"""Reads the options that only this package knows, for either back end."""

from dataclasses import replace

from vllm.config import SpeculativeConfig

from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.catalog import CORPUS, DRAFT_VOCABULARY, WITH_LOOKUP
from vllm_ascend_spec.speculation.config import SpecConfig
from vllm_ascend_spec.speculation.corpus import loading
from vllm_ascend_spec.speculation.settings import draft_vocabulary


def read(spec: SpeculativeConfig, settings: Settings) -> SpecConfig:
    """Returns vLLM's settings with `with_lookup`, `draft_vocabulary` and `corpus`. The ceiling is
    still the drafter's k, since each back end decides how much longer a lookup may be."""
    vocabulary, target = None, spec.target_model_config
    if path := settings.get(DRAFT_VOCABULARY):  # It is read here, so that no worker needs the file.
        vocabulary = draft_vocabulary.load(path, target)
    return replace(
        SpecConfig.from_vllm(spec),
        with_lookup=bool(settings.get(WITH_LOOKUP)),
        draft_vocabulary=vocabulary,
        corpus=loading.load(settings[CORPUS], target) if CORPUS in settings else None,
    )
