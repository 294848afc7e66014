"""Random LoRA adapters in PEFT's layout, and the checkpoints that have them merged in."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.support import checkpoints, inside

# Every projection of attention and of a dense MLP, in any family
EVERY_PROJECTION = (
    r"layers\.\d+\.(self_attn\.(?!kv_b)\w+_proj\w*|mlp\.\w+_proj|linear_attn\.(in|out)_proj\w*)$"
)
OPTIONS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
_PEFT = "base_model.model."


def write(folder, factors, rank, alpha):
    """`factors` maps a layer's name to its A and its B."""
    tensors = {
        f"{_PEFT}{name}.lora_{letter}.weight": factor.contiguous()
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    targets = sorted({name.rpartition(".")[2] for name in factors})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": targets}
    config |= {"r": rank, "lora_alpha": alpha, "bias": "none"}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def random(model, folder, rank, strength=0.3, pattern=EVERY_PROJECTION):
    """Each layer changes by about `strength` of its weight's spread. An MTP layer gets nothing."""
    config, weights = checkpoints.read(model)
    depth = config.get("text_config", config)["num_hidden_layers"]
    chance, factors = torch.Generator().manual_seed(rank), {}
    for key, weight in sorted(weights.items()):
        name = key.removesuffix(".weight")
        if re.search(pattern, name) and not re.search(rf"mtp|visual|layers\.{depth}\.", name):
            a = torch.randn(rank, weight.shape[-1], generator=chance) / rank**0.5
            b = torch.randn(len(weight), rank, generator=chance)
            factors[name] = a, b * strength * weight.float().std() / 2
    assert factors
    return write(folder, factors, rank, alpha=2 * rank)


def merged(model, adapter, folder):
    """Returns a copy of the checkpoint with W + alpha / r * B A, in float32."""
    shutil.copytree(model, folder)
    config, weights = checkpoints.read(model)
    peft = json.loads(Path(adapter, "adapter_config.json").read_text())
    factors = load_file(Path(adapter, "adapter_model.safetensors"))
    for key, a in factors.items():
        if key.endswith(".lora_A.weight"):
            name = key.removeprefix(_PEFT).replace(".lora_A", "")
            name = name if name in weights else name.removeprefix("language_model.")
            change = factors[key.replace("lora_A", "lora_B")] @ a * peft["lora_alpha"] / peft["r"]
            weights[name] = weights[name].float() + change
    checkpoints.write(Path(folder), config, weights)
    return str(folder)


def apply_to(model, adapter):
    """Adds the adapter beside each projection of transformers' model, which may be quantized."""
    peft = json.loads(Path(adapter, "adapter_config.json").read_text())
    factors = load_file(Path(adapter, "adapter_model.safetensors"))
    for name, layer in model.named_modules():
        if (a := factors.get(f"{_PEFT}{name}.lora_A.weight")) is not None:
            change = factors[f"{_PEFT}{name}.lora_B.weight"] @ a * peft["lora_alpha"] / peft["r"]
            layer.register_forward_hook(lambda _, x, y, change=change: y + x[0] @ change.T)


def request(folder, number):
    return folder and LoRARequest(Path(folder).name, number, str(folder))


def generate(llm, prompts, params, adapters):
    """`adapters` has a `LoRARequest` for each prompt, or None for the base model."""
    generate_with = llm.generate
    llm.generate = lambda *args, **kwargs: generate_with(*args, lora_request=adapters, **kwargs)
    try:
        return inside.generate(llm, prompts, [params] * len(prompts))
    finally:
        del llm.generate


def add_requests(llm, adapters):
    """Adds an endless greedy request for each adapter, and returns their names."""
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=None)
    for index, adapter in enumerate(adapters):
        prompt = {"prompt_token_ids": [3, 4, 5 + index]}
        llm.llm_engine.add_request(f"steady{index}", prompt, params, lora_request=adapter)
    return [f"steady{index}" for index in range(len(adapters))]
