"""Checkpoints with an MTP layer, and that layer's drafts by transformers. Nothing here uses vLLM.

DeepSeek-V3's report defines the layer: normalise the target's last state and the next token's
embedding, project the two to one, and run a decoder layer, a norm and the shared output layer.
"""

import copy
import json
import shutil
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm

from tests.support import checkpoints

MIMO_PREFIX = "model.mtp_layers.0."
_MIMO_CONFIG = """from transformers import Qwen2Config


class MiMoConfig(Qwen2Config):
    model_type = "mimo"
"""


class Published(NamedTuple):
    """How a family's authors name and order the parts."""

    prefix: str
    mixer: str
    token_norm: str
    state_norm: str
    final_norm: str
    state_first: bool
    reads_normed_state: bool


_AS_DEEPSEEK = Published(
    "model.layers.{}.",
    "eh_proj",
    "enorm",
    "hnorm",
    "shared_head.norm",
    state_first=False,
    reads_normed_state=True,
)
LATENT = ["DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"]
LATENT += ["Glm4MoeLiteForCausalLM", "GlmMoeDsaForCausalLM"]
PUBLISHED = {
    "MiMoForCausalLM": Published(
        MIMO_PREFIX,
        "input_proj",
        "token_layernorm",
        "hidden_layernorm",
        "final_layernorm",
        state_first=True,
        reads_normed_state=False,
    ),
    **dict.fromkeys(["Glm4MoeForCausalLM", *LATENT], _AS_DEEPSEEK),
}


def save(folder, config, weights, beside):
    """With the tokenizer of the checkpoint `beside`."""
    checkpoints.write(folder, config, weights)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(Path(beside, name), Path(folder, name))


def as_mimo(config, weights):
    """A Llama as MiMo, which is Qwen2 with an MTP layer. The function stays the same."""
    biases = {
        name.replace("weight", "bias"): weight.new_zeros(len(weight))
        for name, weight in weights.items()
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    }
    label = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "attention_bias": True}
    return config | label | {"num_nextn_predict_layers": 1}, biases | weights


def random_layer(config, weights):
    """Shaped like the target's last decoder layer."""
    names, size = PUBLISHED[config["architectures"][0]], config["hidden_size"]
    last = f"model.layers.{config['num_hidden_layers'] - 1}."
    shapes = {n.removeprefix(last): w.shape for n, w in weights.items() if n.startswith(last)}
    # The last layer may share an earlier one's indexer, but this one has its own.
    shapes |= {n.split(".", 3)[3]: w.shape for n, w in weights.items() if ".indexer." in n}
    shapes[f"{names.mixer}.weight"] = (size, 2 * size)
    shapes |= {
        f"{n}.weight": (size,) for n in (names.token_norm, names.state_norm, names.final_norm)
    }
    prefix = names.prefix.format(config["num_hidden_layers"])
    return {
        prefix + name: 0.1 * torch.randn(shape) + name.endswith("norm.weight")
        for name, shape in shapes.items()
    }


def _with_untrained_layer(name):
    def build(folder):
        torch.manual_seed(0)
        config, weights = checkpoints.read(checkpoints.tiny(name))
        weights["lm_head.weight"][20:26] *= 3  # so that some drafts are accepted
        save(folder, config, weights | random_layer(config, weights), checkpoints.tiny(name))

    return checkpoints.cached_folder(f"mtp-{Path(checkpoints.tiny(name)).name}", build, __file__)


tiny_mimo = partial(_with_untrained_layer, "mimo")
tiny_glm = partial(_with_untrained_layer, "glm-4-moe")
TINY = {"MiMoForCausalLM": tiny_mimo, "Glm4MoeForCausalLM": tiny_glm}


def as_published(source, folder):
    """As Xiaomi's are: a config class of its own. And as GLM's: the layer in a file of its own."""
    config, weights = checkpoints.read(source)
    config |= {"model_type": "mimo", "auto_map": {"AutoConfig": "configuration_mimo.MiMoConfig"}}
    save(folder, config, {}, beside=source)
    Path(folder, "configuration_mimo.py").write_text(_MIMO_CONFIG)
    files = {n: "mtp.safetensors" if MIMO_PREFIX in n else "model.safetensors" for n in weights}
    for file in set(files.values()):
        save_file({n: w for n, w in weights.items() if files[n] == file}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return str(folder)


class Reference:
    def __init__(self, target, weights):
        """`target` is transformers' model."""
        self.names = names = PUBLISHED[target.config.architectures[0]]
        prefix = names.prefix.format(target.config.num_hidden_layers)
        own = {
            n.removeprefix(prefix): w.float() for n, w in weights.items() if n.startswith(prefix)
        }
        self.mixer, self.token_norm, self.state_norm, final_norm = (
            own.pop(f"{name}.weight")
            for name in (names.mixer, names.token_norm, names.state_norm, names.final_norm)
        )
        self.embedding = own.pop("embed_tokens.weight", target.model.embed_tokens.weight)
        self.head = own.pop("shared_head.head.weight", target.lm_head.weight)
        # The rest is a model of one layer, which transformers builds as it does the target's last.
        config = copy.deepcopy(target.config)
        config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0})
        for key, place in {"layer_types": -1, "mlp_layer_types": -1, "indexer_types": 0}.items():
            if kinds := getattr(config, key, None):
                setattr(config, key, [kinds[place]])
        state = {f"model.layers.0.{name}": weight for name, weight in own.items()}
        state |= {"model.norm.weight": final_norm, "model.embed_tokens.weight": self.embedding}
        state["lm_head.weight"] = self.head
        config.tie_word_embeddings = False
        model, report = type(target).from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        self.block, self.epsilon = model.model.requires_grad_(False), config.rms_norm_eps
        if getattr(config, "index_share_for_mtp_iteration", False):
            self.block.layers[0].self_attn.indexer.register_forward_hook(self._share_choice)

    def _share_choice(self, indexer, inputs, chosen):
        """Each later pass attends to the keys that the first one chose."""
        first = chosen[0, self.first_rows - 1]
        # Where that row saw too few keys, it has filled up with hidden ones.
        chosen[0, self.first_rows :] = first.where(first < self.first_rows, first[0])

    def drafts(self, unnormed, normed, tokens, count, choose=torch.argmax):
        """The target's last states are for all of `tokens` but the last."""
        states, tokens = normed if self.names.reads_normed_state else unnormed, tokens[1:]
        self.first_rows = len(tokens)
        for _ in range(count):
            embeddings = self.embedding[None, tokens]
            embeddings[:, 0] = 0  # as vLLM serves these layers
            parts = [
                rms_norm(x, x.shape[-1:], weight, self.epsilon)
                for x, weight in ((embeddings, self.token_norm), (states, self.state_norm))
            ]
            mixed = linear(torch.cat(parts[:: -1 if self.names.state_first else 1], -1), self.mixer)
            following = self.block(inputs_embeds=mixed, use_cache=False).last_hidden_state[:, -1:]
            tokens.append(int(choose(linear(following, self.head).flatten())))
            states = torch.cat([states, following], dim=1)
        return tokens[-count:]


@lru_cache(2)
def reference(target, folder):
    return Reference(target, checkpoints.read(folder)[1])
