"""Short generations by real engines, on a random model that needs no download."""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from vllm_ascend_spec.catalog.control import Control, control_of
from vllm_ascend_spec.selfcheck import Finding, attempt, require
from vllm_ascend_spec.selfcheck.isolation import run_isolated

_VOCAB, _TOKENS, _DRAFTS = 512, 24, 3
_LENGTHS = (3, 1, 0, 2, 3, 0, 0)  # of one step after another
_PROMPTS = [[(7 * i + request) % _VOCAB for i in range(120 + request)] for request in range(3)]
# In 16 bits, the engine and a float32 reference may order logits this close differently.
_ROUNDING = 0.15


def _generate(
    folder: str, eager: bool, devices: int
) -> tuple[list[list[tuple[int, float]]], float]:
    """Each reply's tokens with their logprobs, and the share of drafts accepted."""
    from vllm import LLM, SamplingParams

    spec = {"model": folder, "num_speculative_tokens": _DRAFTS}
    llm = LLM(
        folder,
        speculative_config=spec,
        skip_tokenizer_init=True,
        enforce_eager=eager,
        tensor_parallel_size=devices,
        block_size=128,
        compilation_config={"decode_cudagraph_capture_request_sizes": [4]},
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        num_gpu_blocks_override=16,
        disable_log_stats=False,
    )
    scheduler, lengths = llm.llm_engine.engine_core.engine_core.scheduler, cycle(_LENGTHS)
    tunes = control_of(llm.llm_engine.vllm_config) is Control.TUNES
    require(tunes, "the length cannot tune itself here; `vllm serve` logs why")
    scheduler.planner.tuner.choose = lambda requests, context: [next(lengths)] * len(requests)
    params = SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True, logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": p} for p in _PROMPTS], params, use_tqdm=False)
    replies = [
        [(t, entry[t].logprob) for t, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
        for reply in (output.outputs[0] for output in outputs)
    ]
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{n}_tokens"] for n in ("accepted", "draft"))
    return replies, accepted / max(drafted, 1)


def findings(on_two_devices: bool) -> Iterator[Finding]:
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads: Any = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=_VOCAB, initializer_range=0.05, **sizes, **heads)
    )
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        generate = cache(partial(run_isolated, _generate, folder))

        def lossless(eager: bool, devices: int = 1) -> str:
            replies, acceptance = generate(eager, devices)
            for prompt, reply in zip(_PROMPTS, replies, strict=True):
                tokens = torch.tensor([prompt + [token for token, _ in reply]])
                rows = model(tokens).logits[0, len(prompt) - 1 : -1]
                gap = float((rows.amax(1) - rows.gather(1, tokens[:, len(prompt) :].T)[:, 0]).max())
                require(gap <= _ROUNDING, f"a token's logit is {gap:.2f} below the best")
            require(acceptance >= 0.7, f"a model accepted {acceptance:.0%} of its own drafts")
            return f"transformers' tokens at changing lengths; {acceptance:.0%} of drafts accepted"

        def graphs_match() -> str:
            lossless(eager=False)
            gaps = []
            for graph, eager in zip(generate(False, 1)[0], generate(True, 1)[0], strict=True):
                for (token, logprob), (other, other_logprob) in zip(graph, eager, strict=True):
                    gaps.append(abs(logprob - other_logprob))
                    if token != other:  # a near tie; the replies now differ for good reason
                        break
            require(max(gaps) <= _ROUNDING, f"logprobs differ by {max(gaps):.2f}")
            return f"logprobs differ by {max(gaps):.1g}"

        remedy = "Do not serve. Report this with `check --json`."
        yield attempt("lossless generation", remedy, lambda: lossless(eager=True))
        yield attempt("graph against eager", "Serve with --enforce-eager.", graphs_match)
        if on_two_devices:
            remedy = "Serve on one device, or try --enforce-eager."
            yield attempt("generation on two devices", remedy, lambda: lossless(False, devices=2))
