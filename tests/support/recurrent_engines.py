"""What the tests of engines with a recurrent state share."""

import torch

from tests.support import inside, tiny_heads

PROMPTS = [[(7 * place + 3) % 509 for place in range(150)], [9, 8, 7], [20, 21, 22, 23] * 9]
OPTIONS = {"max_num_seqs": 4, "compilation_config": {"decode_cudagraph_capture_request_sizes": [4]}}
MTP = tiny_heads.spec("mtp")
SPECS = {"plain": None, "suffix": tiny_heads.spec("suffix"), "mtp": MTP}


def memories(llm):
    layers = [m for m in inside.runner(llm).model.modules() if hasattr(m, "memory")]
    return [memory for layer in layers for memory in (layer.memory, layer.kept)]


def poison(llm):
    inside.drain(llm)
    with torch.inference_mode():
        for memory in memories(llm):
            for tensor in vars(memory).values():
                tensor.fill_(torch.nan)


# Qwen3.5-27B's.
PUBLISHED = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_hidden_layers": 64}
PUBLISHED |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
PUBLISHED["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * 16


def bytes_held(llm):
    return sum(tensor.nbytes for memory in memories(llm) for tensor in vars(memory).values())
