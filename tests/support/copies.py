"""Drives a guest's predictions and lookups, and reads what came of them."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch

from tests.support import chains, checkpoints, inside
from tests.support.engines import Run
from vllm_ascend_spec.speculation.scheduler.report import BY_SOURCE
from vllm_ascend_spec.speculation.tuner.sources import Source


@dataclass
class Outcome:
    run: Run
    report: dict  # what the scheduler has counted

    @property
    def tokens(self):
        return self.run.tokens

    @property
    def tokens_a_step(self):
        """Over all of the requests' decode steps, whether or not they had drafts."""
        return self.report["tokens"] / self.report["steps"]

    def drafted(self, source):
        return self.report[BY_SOURCE[source][0]]

    def accepted(self, source):
        return self.report[BY_SOURCE[source][1]]


def replies(engine, prompts, count, predictions=None, salt=None, blocks=None, **params):
    """Generates `count` tokens for each prompt, greedily by default, and in `blocks` if given."""
    params = {"temperature": 0, "max_tokens": count, "ignore_eos": True} | params
    each = [
        params | {"extra_args": prediction and {"prediction": prediction}}
        for prediction in predictions or [None] * len(prompts)
    ]
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]

    def work(llm):
        if blocks:
            return inside.generate_in_few_blocks(llm, blocks, prompts, each)
        return inside.generate(llm, prompts, each)

    return Outcome(*engine.run(inside.count_reports, work))


def edited(reply, stranger):
    """Returns the reply with one token replaced by `stranger`, three dropped and two put in."""
    a, b, c = (len(reply) * quarter // 4 for quarter in (1, 2, 3))
    return [*reply[:a], stranger, *reply[a + 1 : b], *reply[b + 3 : c], *[stranger] * 2, *reply[c:]]


_SIZE, _STATES = 128, len(chains.TARGET)
_CHAIN = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-9}
_CHAIN |= dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), _SIZE)
_CHAIN |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
_CHAIN |= {"max_position_embeddings": 1024}


def _idle_layer(prefix, norms):
    names = [f"self_attn.{name}_proj" for name in "qkvo"]
    names += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    layer = {name: torch.zeros(_SIZE, _SIZE) for name in names}
    layer |= {f"{name}_layernorm": torch.ones(_SIZE) for name in norms}
    return {f"{prefix}layers.0.{name}.weight": weight for name, weight in layer.items()}


def _write_chain(folder):
    """A Llama whose state is its last token, one-hot. Its output layer has the target's logits for
    the first three states, and the drafter's for the next three."""
    logits = torch.full((_SIZE, _SIZE), -30.0)  # [next token, state]
    logits[:_STATES, : 2 * _STATES] = torch.cat([chains.TARGET, chains.DRAFTER]).log().T
    weights = _idle_layer("model.", ("input", "post_attention")) | {
        "model.embed_tokens.weight": torch.eye(_SIZE),
        "model.norm.weight": torch.ones(_SIZE) / _SIZE**0.5,
        "lm_head.weight": logits,
    }
    checkpoints.write(folder, _CHAIN, weights)


def _write_chain_head(folder):
    from_the_token = torch.eye(_SIZE).roll(_STATES, dims=0)
    fc = torch.cat([from_the_token, torch.zeros(_SIZE, _SIZE)], dim=1)
    checkpoints.write(folder, _CHAIN, _idle_layer("", ("post_attention",)) | {"fc.weight": fc})


def chain_target():
    return checkpoints.cached_folder("chain", _write_chain, __file__)


def chain_spec(**own):
    """An EAGLE head that draws its tokens, and prefers what the target avoids."""
    head = checkpoints.cached_folder("chain-head", _write_chain_head, __file__)
    spec = {"method": "eagle", "model": head, "draft_sample_method": "probabilistic"}
    return spec | {"num_speculative_tokens": 2, "adaptive_length": False} | own


def keep_the_drafters_logits(llm):
    """Leaves out the rule that makes a copied token's draft logits one-hot."""
    from vllm_ascend_spec.guest import mixer

    mixer.one_hot_draft_logits = lambda *args: nullcontext()


def p_value_with_copied_and_drawn_drafts(engine, count):
    """Tests the first three tokens of `count` sampled replies against the chain's distribution.

    Each reply is predicted. Where its first token is the predicted one, the next two are copied,
    and otherwise the drafter draws them.
    """
    outcome = replies(engine, [[0]] * count, 3, [[0, 0, 0, 0]] * count, temperature=1)
    for source in (Source.METHOD, Source.PREDICTION):
        assert outcome.drafted(source) > count // 4 and outcome.accepted(source) > count // 10
    return chains.p_value(torch.tensor(outcome.tokens))


def passes_of_the_head(llm, prompt):
    """Returns the most draft tokens that the head itself has sampled in a step."""
    speculator, steps = inside.runner(llm).speculator, []
    propose = speculator.propose

    def noting(*args, **kwargs):
        speculator.draft_tokens.fill_(-1)
        drafts = propose(*args, **kwargs)
        steps.append(int((speculator.draft_tokens[0] >= 0).sum()))
        return drafts

    speculator.propose = noting
    try:
        inside.generate(llm, [prompt], [{"temperature": 0, "max_tokens": 9, "ignore_eos": True}])
    finally:
        speculator.propose = propose
    return max(steps)
