"""The weights that each kind of drafter must have.

vLLM leaves a missing weight uninitialised and drops some that it does not know. The replies stay
right, so such a drafter is useless without a sign.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm_ascend_spec.catalog.families import FAMILIES
from vllm_ascend_spec.catalog.methods import Method, method_of
from vllm_ascend_spec.catalog.mtp import MTP_LAYERS, mtp_layer_of
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.settings.weights import Shape, Weights

Shapes = dict[str, Shape]
_NEVER_READ = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "t2d",  # for training
    "mask_hidden",  # for drafting in parallel
)
# Beside int8 weights. Their loader checks them.
_OF_QUANTIZATION = ("_scale", "_offset", "_zero_point", "quant_bias", "norm.bias", "rot.weight")
_NAMES_SHOWN = 4


@dataclass
class _Layout:
    required: Shapes
    optional: Shapes = field(default_factory=dict)
    spell: Callable[[str], str] = str  # a checkpoint's name for a weight -> the one here
    loads_with_extras: bool = False
    unread: tuple[str, ...] = ()  # how names start that are for another method


def _layer(prefix: str, model: Any, inputs: int, qkv_bias: bool, qk_norm: bool) -> Shapes:
    config, head = model.hf_text_config, model.get_head_size()
    hidden, inner = config.hidden_size, getattr(config, "intermediate_size", 0)
    queries, keys = config.num_attention_heads * head, model.get_total_num_kv_heads() * head
    out_bias, mlp_bias = (getattr(config, name, False) for name in ("attention_bias", "mlp_bias"))
    shapes: Shapes = {}
    for name, rows, columns, has_bias in (
        ("self_attn.q", queries, inputs, qkv_bias or out_bias),
        ("self_attn.k", keys, inputs, qkv_bias or out_bias),
        ("self_attn.v", keys, inputs, qkv_bias or out_bias),
        ("self_attn.o", hidden, queries, out_bias),
        ("mlp.gate", inner, hidden, mlp_bias),
        ("mlp.up", inner, hidden, mlp_bias),
        ("mlp.down", hidden, inner, mlp_bias),
    ):
        shapes[f"{name}_proj.weight"] = (rows, columns)
        if has_bias:
            shapes[f"{name}_proj.bias"] = (rows,)
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    if qk_norm:
        shapes |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    return {prefix + name: shape for name, shape in shapes.items()}


def _family_layer(prefix: str, model: Any) -> Shapes:
    config, family = model.hf_text_config, FAMILIES[model.architectures[0]]
    qk_norm = family.qk_norm or getattr(config, "use_qk_norm", False)
    shapes = _layer(prefix, model, config.hidden_size, family.qkv_bias, qk_norm)
    if not family.out_bias:
        shapes.pop(f"{prefix}self_attn.o_proj.bias", None)
    if family.gated_queries:
        rows, columns = shapes[name := f"{prefix}self_attn.q_proj.weight"]
        shapes[name] = (2 * rows, columns)
    return shapes


def _experts(prefix: str, model: Any, stacked: bool) -> Shapes:
    config, count = model.hf_text_config, model.get_num_experts()
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    shapes: Shapes = {"gate.weight": (count, hidden)}
    widths = {} if stacked else {f"experts.{index}": inner for index in range(count)}
    if stacked:
        shapes["experts.gate_up_proj"] = (count, 2 * inner, hidden)
        shapes["experts.down_proj"] = (count, hidden, inner)
    if hasattr(config, "shared_expert_intermediate_size"):  # as Qwen names them
        widths["shared_expert"] = config.shared_expert_intermediate_size
        shapes["shared_expert_gate.weight"] = (1, hidden)
    else:  # as GLM and DeepSeek do
        shapes["gate.e_score_correction_bias"] = (count,)
        if config.n_shared_experts:
            widths["shared_experts"] = inner * config.n_shared_experts
    for name, width in widths.items():
        shapes |= {f"{name}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")}
        shapes[f"{name}.down_proj.weight"] = (hidden, width)
    return {prefix + name: shape for name, shape in shapes.items()}


def _draft_model(model: Any) -> _Layout:
    config = model.hf_config
    table = (config.vocab_size, config.hidden_size)
    layout = _Layout({"model.embed_tokens.weight": table, "model.norm.weight": table[1:]})
    (layout.optional if config.tie_word_embeddings else layout.required)["lm_head.weight"] = table
    for index in range(config.num_hidden_layers):
        layout.required |= _family_layer(f"model.layers.{index}.", model)
    if layer := mtp_layer_of(config):
        layout.unread = (layer.prefix_in(config),)
    return layout


def _mtp(target: Any, weights: Weights) -> _Layout:
    config, layer = target.hf_text_config, MTP_LAYERS[target.architectures[0]]
    prefix, hidden = layer.prefix_in(config), config.hidden_size
    required = _family_layer(prefix + layer.block, target)
    if target.is_moe:
        mlp = f"{prefix}{layer.block}mlp."
        required = {name: shape for name, shape in required.items() if not name.startswith(mlp)}
        required |= _experts(mlp, target, weights.any_ends_with("experts.down_proj"))
    required |= {f"{prefix}{norm}.weight": (hidden,) for norm in layer.norms}
    required[f"{prefix}{layer.mixer}.weight"] = (hidden, 2 * hidden)
    tables = (prefix + name for name in (layer.embedding, layer.head) if name)
    return _Layout(required, dict.fromkeys(tables, (config.vocab_size, hidden)))


def _eagle(model: Any) -> _Layout:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    required: Shapes = {"fc.weight": (hidden, 2 * hidden)}
    for index in range(config.num_hidden_layers):
        required |= _layer(f"layers.{index}.", model, hidden, config.qkv_bias, False)
    del required["layers.0.input_layernorm.weight"]
    tables = dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), (config.vocab_size, hidden))
    return _Layout(required, tables | {"fc.bias": (hidden,)})


def _eagle3(model: Any) -> _Layout:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    drafted = getattr(config, "draft_vocab_size", None) or config.vocab_size
    layout = _Layout(
        {"norm.weight": (hidden,)},
        {"embed_tokens.weight": (config.vocab_size, hidden), "fc.bias": (hidden,)},
        spell=lambda name: name.replace("midlayer.", "layers.0."),
    )
    own_vocabulary = {"lm_head.weight": (drafted, hidden), "d2t": (drafted,)}
    (layout.required if drafted < config.vocab_size else layout.optional).update(own_vocabulary)
    for index in range(config.num_hidden_layers):
        own = (hidden if index else 2 * hidden, config.qkv_bias, "Qwen3" in model.architectures[0])
        layout.required |= _layer(f"layers.{index}.", model, *own)
        (layout.optional if index else layout.required)[f"layers.{index}.hidden_norm.weight"] = (
            hidden,
        )
    state, count = getattr(config, "target_hidden_size", hidden), config.num_aux_hidden_states
    mixer: Shapes = {"fc.weight": (hidden, count * state)}
    if config.norm_before_fc:
        mixer["input_norm.weight"] = (count * state,)
    if getattr(config, "fc_norm", False):
        mixer |= {f"fc_norm.{index}.weight": (state,) for index in range(count)}
    mixes = (getattr(config, "eagle_config", None) or {}).get("use_aux_hidden_state", True)
    (layout.required if mixes else layout.optional).update(mixer)
    return layout


def _block(model: Any) -> _Layout:
    config, hidden = model.hf_config, model.hf_config.hidden_size
    drafted = getattr(config, "draft_vocab_size", None) or config.vocab_size
    state = getattr(config, "target_hidden_size", None) or hidden
    layout = _Layout(
        {"fc.weight": (hidden, config.num_aux_hidden_states * state)},
        {"embed_tokens.weight": (config.vocab_size, hidden)},
        spell=lambda name: name.replace("midlayer.", "layers.0."),
        unread=("confidence_head.",),
    )
    layout.required |= dict.fromkeys(("hidden_norm.weight", "norm.weight"), (hidden,))
    own_vocabulary = {"lm_head.weight": (drafted, hidden), "d2t": (drafted,)}
    (layout.required if drafted < config.vocab_size else layout.optional).update(own_vocabulary)
    for index in range(config.num_hidden_layers):
        layout.required |= _layer(f"layers.{index}.", model, hidden, False, True)
    return layout


def _dspark(model: Any) -> _Layout:
    layout, config = _block(model), model.hf_config
    drafted = getattr(config, "draft_vocab_size", None) or config.vocab_size
    for name, rows in (("w1", config.vocab_size), ("w2", drafted)):
        layout.required[f"markov_head.markov_{name}.weight"] = (rows, config.markov_rank)
    return layout


def _mlp(model: Any) -> _Layout:
    config, size = model.hf_config, model.hf_config.state_size
    table = (config.vocab_size, size)
    stage: Shapes = {"emb.weight": table, "head.weight": table, "proj.weight": (size, size)}
    stage |= {"ln.weight": (size,), "ln.bias": (size,)}

    def spell(name: str) -> str:
        """A checkpoint may keep a tied weight under any stage's number."""
        kind, _, rest = (name := name.removeprefix("speculator.")).partition(".")
        if not config.tie_weights or name == "proj.0.weight":
            return name
        return f"{kind}.{int(kind == 'proj')}.{rest.partition('.')[2]}"

    shapes = {
        spell(name.replace(".", f".{index}.")): shape
        for index in range(config.n_predict)
        for name, shape in stage.items()
    }
    shapes["proj.0.weight"] = (size, config.emb_dim)
    return _Layout(shapes, spell=spell, loads_with_extras=True)


_LAYOUTS: dict[str, Callable[[Any], _Layout]] = {
    Method.DRAFT_MODEL: _draft_model,
    Method.EAGLE: _eagle,
    Method.EAGLE3: _eagle3,
    Method.MLP_SPECULATOR: _mlp,
    Method.DFLASH: _block,
    Method.DSPARK: _dspark,
}


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def check(spec: Any, weights: Weights) -> None:
    model, method = spec.draft_model_config, method_of(spec)
    if "tok_embeddings.weight" in weights.shapes and method == Method.DRAFT_MODEL:
        return  # Mistral's own format, which vLLM renames
    if model.is_moe and method == Method.DRAFT_MODEL:
        return  # experts are saved in several layouts, and vLLM's loader names what is missing
    # vLLM builds an MTP layer from the target's config.
    layout = (
        _mtp(spec.target_model_config, weights) if method == Method.MTP else _LAYOUTS[method](model)
    )
    known = layout.required | layout.optional
    skipped = _NEVER_READ + (_OF_QUANTIZATION if model.quantization else ())
    read = (name for name in weights.shapes if not name.startswith(layout.unread))
    names = {layout.spell(name): name for name in read if not name.endswith(skipped)}
    remedy = "Its config.json and its weights must be of one model: download both again."
    for ours, name in names.items():
        if known.get(ours, weights.shapes[name]) != weights.shapes[name]:
            raise ValueError(
                f"The drafter's file {weights.files[name]} has {name} of shape "
                f"{list(weights.shapes[name])}, where {list(known[ours])} is needed. {remedy}"
            )
    drafter = f"The drafter {model.model} (method {method})"
    if missing := layout.required.keys() - names.keys():
        raise ValueError(f"{drafter} lacks the weights {_listed(missing)}. {remedy}")
    if extra := [name for ours, name in names.items() if ours not in known]:
        problem = f"{drafter} has weights that nothing would read: {_listed(extra)}."
        if not layout.loads_with_extras:
            raise ValueError(f"{problem} Use a drafter in a layout that docs/methods.md lists.")
        logger.warning("%s Check n_predict in its config.json.", problem)
