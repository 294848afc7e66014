"""Quick engines for the checkpoints in published layouts."""

import torch

from tests.support import published, references
from tests.support.engines import Engine
from tests.support.methods import K
from tests.support.prompts import TINY_PROMPTS


def register_a_streaming_loader():
    """Like vLLM's for object storage, it is not the default one, so no header is read ahead."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader("stream")
    class Stream(BaseModelLoader):
        def download_model(self, model_config):
            pass

        def load_weights(self, model, model_config):
            files = published.read_all(model_config.model).values()
            model.load_weights(item for tensors in files for item in tensors.items())


COUNT = 12
QUICK = {"enforce_eager": True, "short_cuts": True, "skip_tokenizer_init": True}
GREEDY = {"max_tokens": COUNT, "ignore_eos": True}
FIXED = {"num_speculative_tokens": K, "adaptive_length": False}


def start(folder, spec=None, **options):
    trusts = {"trust_remote_code": published.has_own_code(folder)}
    return Engine(folder, spec, **QUICK | trusts | options)


def reply(folder, spec=None, **options):
    with start(folder, spec, **options) as engine:
        return engine.generate(TINY_PROMPTS, **GREEDY)


def largest_error(folder, floats, **options):
    """Returns the largest error in any token's log-probability, at any position of a prompt."""
    text = TINY_PROMPTS[0]
    with start(folder, max_logprobs=512, **options) as engine:
        (output,) = engine.generate([text], max_tokens=1, prompt_logprobs=512).outputs
    rows = [[row[token].logprob for token in range(512)] for row in output.prompt_logprobs[1:]]
    return float((torch.tensor(rows) - references.log_probabilities(floats, text)[:-1]).abs().max())
