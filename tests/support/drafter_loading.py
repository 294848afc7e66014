"""Loads many drafters in one guest's engine, each as the start of an engine would."""

import json
import logging
import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import inside, published
from tests.support.engines import DEFAULTS

# vLLM has no MLP speculator, and cannot build the other two from the keys that their configs have.
_NOT_FOR_VLLM = {"ibm-mlp", "ibm-tied-mlp", "deepspec-dflash", "specforge-dspark"}
HEADS_THAT_VLLM_LOADS = sorted(published.HEADS.keys() - _NOT_FOR_VLLM)
# A drafter borrows the first three from the target, and does without the rest. Of experts and of
# layers, the first stands for all.
_NOT_MISSED = re.compile(
    r"embed_tokens\.|lm_head\.|shared_head\.head\.|^fc\.bias|t2d|confidence_head\."
    r"|weight_offset$"
    r"|\bexperts\.[1-9]|^layers\.[1-9]"
)


@dataclass
class Outcome:
    error: str = ""
    warnings: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    @property
    def is_clean(self):
        is_checked = any("weights are complete" in note for note in self.notes)
        return is_checked and not self.error and not self.warnings

    @property
    def is_refused_by_us(self):
        return "uninitialised memory" in self.error

    @property
    def is_noticed(self):
        """vLLM's own check comes before ours, and catches some losses."""
        is_refused_by_vllm = "were not initialized from checkpoint" in self.error
        is_named = any("may draft badly" in warning for warning in self.warnings)
        return self.is_refused_by_us or is_refused_by_vllm or is_named

    @property
    def complaint(self):
        return " ".join([self.error, *self.warnings])


@contextmanager
def observed():
    """Yields what this package logs in the block, and the error that ends it."""
    from vllm_ascend_spec.logs import logger

    outcome, handler, level = Outcome(), logging.Handler(), logger.level
    handler.emit = lambda record: (
        outcome.warnings if record.levelno >= logging.WARNING else outcome.notes
    ).append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield outcome
    except (ValueError, KeyError) as error:
        outcome.error = str(error)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def new_runner(llm, target, spec, **options):
    """Returns another runner of the engine's platform, which has loaded nothing yet."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config

    from vllm_ascend_spec.guest.drafters.install import wrap_drafter_loading

    dtype = llm.llm_engine.model_config.dtype
    options = DEFAULTS | {"dtype": dtype, "enforce_eager": True} | options
    options |= {"skip_tokenizer_init": True, "trust_remote_code": published.has_own_code(target)}
    config = EngineArgs(target, speculative_config=spec, **options).create_engine_config()
    first = inside.runner(llm)
    with set_current_vllm_config(config):
        runner = type(first)(config, first.device)
    wrap_drafter_loading(config, runner.speculator)
    return runner


def load(llm, target, spec, edits=(), **options):
    """Returns the outcome for the drafter as it is, and then for each edited copy of it.

    An edit holds the arguments of `published.edited`.
    """
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    runner = new_runner(llm, target, spec, **options)
    config, outcomes = runner.vllm_config, []
    drafter, layers = config.speculative_config.draft_model_config, config.compilation_config
    source = drafter.model
    with set_current_vllm_config(config), set_default_torch_dtype(drafter.dtype):
        with observed() as outcome:
            runner.load_model()
        outcomes.append(outcome)
        drafters_layers = getattr(runner.speculator, "draft_attn_layer_names", ())
        blocks = {re.match(r".*?\.\d+\.", name)[0] for name in drafters_layers}
        for edit in edits:
            for name in [n for n in layers.static_forward_context if n.startswith(tuple(blocks))]:
                del layers.static_forward_context[name]  # vLLM refuses to build a layer twice.
            with tempfile.TemporaryDirectory() as folder, observed() as outcome:
                drafter.model = published.edited(source, folder, **edit)
                runner.speculator.load_model(runner.model)
            outcomes.append(outcome)
    return outcomes


def own_tensors(target, spec):
    """Returns the names of the drafter's tensors, which for MTP are among the target's."""
    folder = spec.get("model", target)
    weights = [name for tensors in published.read_all(folder).values() for name in tensors]
    if "model" in spec:
        return sorted(weights)
    config = json.loads(Path(folder, "config.json").read_text())
    depth = config.get("text_config", config)["num_hidden_layers"]
    prefixes = ("mtp.", "model.mtp_layers.", f"model.layers.{depth}.")
    return sorted(name for name in weights if name.startswith(prefixes))


def unnoticed_losses(llm, target, spec, **options):
    """Takes out each tensor in turn. Returns the names of those whose loss was not noticed.

    The whole drafter must load with no complaint, both before and after.
    """
    names = [name for name in own_tensors(target, spec) if not _NOT_MISSED.search(name)]
    edits = [*({"remove": [name]} for name in names), {}]
    first, *outcomes, last = load(llm, target, spec, edits, **options)
    assert first.is_clean and last.is_clean, (target, first, last)
    assert len(names) > 8
    return [name for name, each in zip(names, outcomes, strict=True) if not each.is_noticed]


def head_rows(worker):
    """Returns the rows of the target's LM head, and those of each of the drafter's, on one rank."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    def rows(model):
        return [len(each.weight) for each in model.modules() if isinstance(each, ParallelLMHead)]

    return rows(worker.model_runner.model), rows(worker.model_runner.speculator.model)
