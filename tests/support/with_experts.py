"""The tiny Qwen3.5 of vendor_engine/checkpoints.py, with experts that share out its MLPs."""

from pathlib import Path

import torch

from tests.support import checkpoints, mtp
from tests.support.vendor_engine.checkpoints import HIDDEN, target

_EXPERTS = 4  # Every token goes to all, and each has its share of the neurons. So each rank counts.


def _write(folder):
    config, dense = checkpoints.read(source := target("qwen3.5"))
    size = config.pop("intermediate_size") // _EXPERTS
    config |= {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    config |= {"num_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS}
    config |= {"moe_intermediate_size": size, "shared_expert_intermediate_size": size}
    weights = {}
    for name, weight in dense.items():
        layer, is_mlp, part = name.partition(".mlp.")
        if not is_mlp:
            weights[name] = weight
            continue
        is_down = part.startswith("down")
        for expert, share in enumerate(weight.chunk(_EXPERTS, dim=int(is_down))):
            scale = _EXPERTS if is_down else 1  # The router gives each expert an equal weight.
            weights[f"{layer}.mlp.experts.{expert}.{part}"] = (share * scale).contiguous()
        weights[f"{layer}.mlp.shared_expert.{part}"] = weight.new_zeros(share.shape)
        weights[f"{layer}.mlp.gate.weight"] = torch.zeros(_EXPERTS, HIDDEN)
        weights[f"{layer}.mlp.shared_expert_gate.weight"] = torch.zeros(1, HIDDEN)
    mtp.save(folder, config, weights, beside=source)


def qwen3_5():
    return checkpoints.cached_folder(f"{Path(target('qwen3.5')).name}-experts", _write, __file__)
