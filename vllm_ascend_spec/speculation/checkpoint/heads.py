"""The tensors of each kind of head. speculation/methods/eagle/config.py has noted the parts that one has."""

from collections.abc import Callable
from typing import Any

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.checkpoint.expected import (
    Expected,
    Shapes,
    attention,
    linear,
    mlp,
    norms,
    under,
)
from vllm_ascend_spec.speculation.checkpoint.files import Weights

_FOR_TRAINING = ("t2d", "mask_hidden")  # the second is for drafting in parallel


def _layer(model: Any, inputs: int, qk_norm: bool) -> Shapes:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    biased = "qkv" * bool(getattr(config, "qkv_bias", False))
    shapes = attention(
        model, inputs, "qkvo" if getattr(config, "attention_bias", False) else biased
    )
    shapes |= under(
        "mlp.", mlp(hidden, config.intermediate_size, getattr(config, "mlp_bias", False))
    )
    shapes |= norms(hidden, "input_layernorm", "post_attention_layernorm")
    if qk_norm:
        shapes |= norms(model.get_head_size(), "self_attn.q_norm", "self_attn.k_norm")
    return shapes


def _prefix(index: int, weights: Weights) -> str:
    is_the_authors = weights.has_module("midlayer") and not weights.has_module("layers.0.self_attn")
    return "midlayer." if index == 0 and is_the_authors else f"layers.{index}."


def _drafted_tokens(config: Any) -> int:
    return getattr(config, "draft_vocab_size", None) or config.vocab_size


def _with_tables(config: Any, required: Shapes) -> Expected:
    """A head borrows the target's where it has none, which takes the target's whole vocabulary."""
    drafted, hidden = _drafted_tokens(config), config.hidden_size
    expected = Expected(required, linear("embed_tokens", config.vocab_size, hidden), _FOR_TRAINING)
    output = linear("lm_head", drafted, hidden) | {"d2t": (drafted,)}
    (expected.required if drafted < config.vocab_size else expected.optional).update(output)
    return expected


def _eagle(model: Any, weights: Weights) -> Expected:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    required = linear("fc", hidden, 2 * hidden, config.fc_bias)
    for index in range(config.num_hidden_layers):
        required |= under(f"layers.{index}.", _layer(model, hidden, qk_norm=False))
    del required["layers.0.input_layernorm.weight"]
    if config.has_lm_head:
        required |= linear("lm_head", config.vocab_size, hidden)
    return Expected(required, linear("embed_tokens", config.vocab_size, hidden), _FOR_TRAINING)


def _eagle3(model: Any, weights: Weights) -> Expected:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    expected = _with_tables(config, norms(hidden, "norm"))
    for index in range(config.num_hidden_layers):
        # Only the first layer reads the embedding beside the state, and norms the two apart.
        prefix, inputs = _prefix(index, weights), hidden if index else 2 * hidden
        expected.required |= under(prefix, _layer(model, inputs, "Qwen3" in model.architectures[0]))
        state_norm = norms(hidden, f"{prefix}hidden_norm")
        (expected.optional if index else expected.required).update(state_norm)
    state, count = getattr(config, "target_hidden_size", hidden), config.num_aux_hidden_states
    mixer = linear("fc", hidden, count * state, config.fc_bias)
    if config.norm_before_fc:
        mixer |= norms(count * state, "input_norm")
    if getattr(config, "fc_norm", False):
        mixer |= norms(state, *(f"fc_norm.{index}" for index in range(count)))
    mixes = (getattr(config, "eagle_config", None) or {}).get("use_aux_hidden_state", True)
    (expected.required if mixes else expected.optional).update(mixer)
    return expected


def _dflash(model: Any, weights: Weights) -> Expected:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    state = getattr(config, "target_hidden_size", None) or hidden
    required = linear("fc", hidden, config.num_aux_hidden_states * state)
    required |= norms(hidden, "hidden_norm", "norm")
    for index in range(config.num_hidden_layers):
        required |= under(_prefix(index, weights), _layer(model, hidden, qk_norm=True))
    expected = _with_tables(config, required)
    expected.spare += ("confidence_head.",)  # it serves only adaptive verification
    return expected


def _dspark(model: Any, weights: Weights) -> Expected:
    expected, config = _dflash(model, weights), model.hf_config
    for name, rows in (("w1", config.vocab_size), ("w2", _drafted_tokens(config))):
        expected.required |= linear(f"markov_head.markov_{name}", rows, config.markov_rank)
    return expected


def _mlp(model: Any, weights: Weights) -> Expected:
    config, size = model.hf_config, model.hf_config.state_size
    root = "speculator." if weights.has_module("speculator") else ""
    first_projection = f"{root}proj.0.weight"  # it reads the target's state, so it is never tied

    def same_as(name: str) -> str:
        """A checkpoint may keep a tied weight under any stage's number."""
        kind, _, rest = name.removeprefix(root).partition(".")
        stage, _, rest = rest.partition(".")
        if not (config.tie_weights and stage.isdecimal()) or name == first_projection:
            return name
        return f"{root}{kind}.{int(kind == 'proj')}.{rest}"

    required: Shapes = {}
    for stage in range(config.n_predict):
        for table in ("emb", "head"):
            required |= linear(f"{root}{table}.{stage}", config.vocab_size, size)
        required |= linear(f"{root}proj.{stage}", size, size if stage else config.emb_dim)
        required |= {f"{root}ln.{stage}.{part}": (size,) for part in ("weight", "bias")}
    return Expected({same_as(name): shape for name, shape in required.items()}, same_as=same_as)


HEADS: dict[str, Callable[[Any, Weights], Expected]] = {
    Method.EAGLE: _eagle,
    Method.EAGLE3: _eagle3,
    Method.MLP_SPECULATOR: _mlp,
    Method.DFLASH: _dflash,
    Method.DSPARK: _dspark,
}
