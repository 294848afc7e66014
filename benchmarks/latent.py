"""Times two layers with DeepSeek-V3's attention sizes and random weights, at a context of 4,096."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import mean
from typing import Any

import torch
import transformers
from vllm import LLM, SamplingParams

from benchmarks.engines import QUIET
from benchmarks.page import Row
from benchmarks.ratios import Sample, ratio
from benchmarks.run import Run
from tests.support import inside
from tests.support.engines import Engine
from vllm_ascend_spec.ascend.ops.operators.latent_attention import latent_attention

CONTEXT, ROUNDS = 4096, 12
TOKENS = 3  # of a round
ROWS = 4  # that verify three draft tokens
# Everything but attention is small. The config's defaults are DeepSeek-V3's sizes.
_SMALL = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 512}
_SMALL |= {"intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 4}
_SMALL |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
_PROMPT = [(7 * place + 3) % 509 for place in range(CONTEXT)]
_CHUNK = 512


def _decoding_seconds(llm: LLM) -> float:
    """Returns the time of a round's steps. The prompt is cached after the first call."""
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=TOKENS + 1, ignore_eos=True)
    engine.add_request("decodes", {"prompt_token_ids": [*_PROMPT, 5]}, params)
    while not any(each.num_output_tokens for each in inside.scheduler(llm).running):
        engine.step()
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return time.perf_counter() - start


def _transformers_round(model: Any) -> Callable[[], float]:
    """Prefills the prompt, and returns a function that times a round's steps."""
    cache = transformers.DynamicCache(config=model.config)
    for chunk in torch.tensor([_PROMPT]).split(_CHUNK, dim=1):
        model(chunk, cache=cache)

    def timed() -> float:
        token, start = torch.tensor([[5]]), time.perf_counter()
        for _ in range(TOKENS):
            token = model(token, cache=cache).logits.argmax(dim=2)
        return time.perf_counter() - start

    return timed


def _attention_seconds(llm: LLM, rows: int) -> Counter[str]:
    """Returns a layer's time in a step of so many rows after the cached prompt, by its part."""
    seconds: Counter[str] = Counter()
    layers = [layer.self_attn for layer in inside.runner(llm).model.model.layers]

    def timing(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[part] += (time.perf_counter() - start) / len(layers)  # type: ignore[assignment]
            return result

        return timed

    body = latent_attention.body
    latent_attention.body = timing("Of that, reading the cache", body)
    for layer in layers:
        layer.forward = timing("An attention layer", layer.forward)
    prompt = {"prompt_token_ids": _PROMPT + [5] * rows}
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.num_cached_tokens == CONTEXT
    latent_attention.body = body
    for layer in layers:
        del layer.forward
    return seconds


@contextmanager
def _model_and_engine() -> Iterator[tuple[Any, Engine]]:
    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(max_position_embeddings=2 * CONTEXT, **_SMALL)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    options: dict[str, Any] = {"dtype": "bfloat16", "short_cuts": True, "enforce_eager": True}
    options |= {"max_model_len": CONTEXT + _CHUNK, "skip_tokenizer_init": True, "max_num_seqs": 1}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with Engine(folder, env=QUIET, shared_env=QUIET, **options) as engine:
            engine.run(_decoding_seconds)
            yield model.requires_grad_(False), engine


def _row(title: str, work: tuple[str, str], seconds: list[tuple[float, float]]) -> Row:
    first, second = ([Sample(1, each) for each in own] for own in zip(*seconds, strict=True))
    times = (f"{1e3 * mean(each.seconds for each in own):.1f}" for own in (first, second))
    cells = (f"{name}: {ms} ms" for name, ms in zip(work, times, strict=True))
    return {
        "Work": title,
        **dict(zip(("First", "Second"), cells, strict=True)),
        "Second's time over first's": ratio(first, second),
    }


def deepseeks_attention(run: Run) -> Iterator[Row]:
    with _model_and_engine() as (model, engine):
        theirs = _transformers_round(model)
        steps = [(engine.run(_decoding_seconds) / TOKENS, theirs() / TOKENS) for _ in range(ROUNDS)]
        yield _row("A decode step", ("ours", "transformers"), steps)
        rounds = [[engine.run(_attention_seconds, n) for n in (1, ROWS)] for _ in range(4 * ROUNDS)]
    for part in sorted(rounds[0][0]):
        yield _row(
            part, ("1 row", f"{ROWS} rows"), [(one[part], more[part]) for one, more in rounds]
        )
