"""A tiny DeepSeek V4 with an MTP layer. Its weights are made while vLLM loads it.

It answers token n with token n + 1, by a wide margin, and its drafter misses every fourth. So its
tokens say nothing about attention: compare its log-probabilities, which depend on every key.
"""

import json
import zlib
from functools import partial
from importlib import import_module

import torch

from tests.support import checkpoints
from tests.support.vendor_engine import on_vllm_ascend

VOCAB, HIDDEN = 64, 1024
_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128, 0],  # The last is the MTP layer's, which has only a window.
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "o_groups": 1,
    "o_lora_rank": 64,
    "index_n_heads": 4,
    "hc_sinkhorn_iters": 2,
    "n_routed_experts": 4,  # Each token takes all, so that rounding decides no route.
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    # Its published routers, by a hash and by a root of softplus, have no formulas here.
    "num_hash_layers": 0,
    "scoring_func": "sigmoid",
}


def _random(name, *shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _weight(name, shape):
    embedding = _random("embedding", VOCAB, HIDDEN)
    if name.endswith("embed_tokens.weight"):
        return embedding
    if name.endswith("head.weight"):
        return embedding.roll(1, dims=0) / 64
    if name.endswith("e_proj.weight"):
        return torch.eye(HIDDEN) - embedding[::4].pinverse() @ embedding[::4]
    if name.endswith("norm.weight"):
        return torch.full(
            shape, 2.0 if name.endswith(("kv_norm.weight", "or.norm.weight")) else 1.0
        )
    size = 0.3 if name.endswith(("wo_b.weight", "h_proj.weight")) else 1
    return _random(name, *shape) * size / max(shape[1:], default=1) ** 0.5


def _prepare():
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    import_module(f"{__name__}.operators")

    @register_model_loader("by_name")
    class Loader(DummyModelLoader):
        def load_weights(self, model, model_config):
            for name, parameter in model.named_parameters():
                parameter.data.copy_(_weight(name, parameter.shape))


def _write(folder):
    (folder / "config.json").write_text(json.dumps(_CONFIG))


def engine(spec=None, **options):
    """Takes the options of `on_vllm_ascend`. The sizes of its cache's pages assume bfloat16."""
    folder = checkpoints.cached_folder("vendor-deepseek-v4", _write, __file__)
    start = partial(on_vllm_ascend, dtype="bfloat16", load_format="by_name", max_logprobs=VOCAB)
    return start(folder, spec, before_start=_prepare, **options)
