"""What start-up says and refuses for a model with a recurrent state, and that state's memory."""

import asyncio
import base64

import pytest
import torch

from tests.support import checkpoints, mtp, recurrent, references, servers
from tests.support.engines import Engine, EngineError
from tests.support.recurrent import DENSE, MOE, NEXT, tiny
from tests.support.recurrent_engines import MTP, PROMPTS, PUBLISHED, bytes_held
from tests.support.settings import assert_refused
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes


def test_it_says_what_a_request_takes_and_how_many_fit(ask, tmp_path):
    model = recurrent.with_config(tiny(DENSE), tmp_path, **PUBLISHED)
    (tmp_path / "model.safetensors").unlink()  # which is of other sizes
    spec = {"method": "suffix", "num_speculative_tokens": 15}
    found, log = ask(spec, model=model, dtype="bfloat16")
    assert found == ("suffix", 15) and "so does each prefix" in log
    assert "takes 194.9 MiB" in log and "--max-num-seqs is 5," in log
    _, log = ask(spec, model=model, dtype="bfloat16", enable_prefix_caching=False)
    assert "--max-num-seqs is 10," in log and "each prefix" not in log
    _, log = ask(model=model, dtype="bfloat16", max_num_seqs=64)
    assert "takes 152.5 MiB" in log and "max-num-seqs" not in log and "Prefix caching" not in log


@pytest.mark.parametrize(
    "flag",
    ["--no-enable-chunked-prefill", "--scheduler-cls=vllm.v1.core.sched.scheduler.Scheduler"],
)
def test_it_says_which_flag_turns_prefix_caching_off(ask, flag):
    _, log = ask(None, flag, model=tiny(DENSE))
    assert f"Prefix caching is off: with {flag.partition('=')[0]}," in log


def test_the_flags_of_tutorials_are_taken(ask):
    spec = '{"method": "qwen3_5_mtp", "num_speculative_tokens": 3, "enforce_eager": true}'
    flags = ["--language-model-only", "--mamba-ssm-cache-dtype=float32", "--trust-remote-code"]
    assert ask(None, "--speculative-config", spec, *flags, model=tiny(MOE))[0] == ("mtp", 3)
    assert ask(MTP | {"method": "qwen3_next_mtp"}, model=tiny(NEXT))[0] == ("mtp", 4)


def test_what_cannot_be_served_is_refused_by_name(ask, tmp_path):
    model, plain = tiny(DENSE), checkpoints.tiny("small-vocabulary")
    assert_refused(ask(MTP | {"num_speculative_tokens": 16}, model=model), "Give 1 to 15")
    assert_refused(ask(model=model, mamba_ssm_cache_dtype="bfloat16"), "--mamba-ssm-cache-dtype")
    assert_refused(ask(model=model, tensor_parallel_size=4), "2 recurrent heads", "split in 4")
    drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    for target in (plain, model):
        assert_refused(ask(drafter, model=target), "cannot be a draft model")
    for changes, words in [
        ({"linear_key_head_dim": 96}, "96 by 64"),
        ({"output_gate_type": "sigmoid"}, "Only SiLU"),
        ({"mtp_num_hidden_layers": 2}, "2 MTP layers"),
    ]:
        assert_refused(ask(MTP, model=recurrent.with_config(model, tmp_path, **changes)), words)


@pytest.mark.parametrize(
    ("lost", "words"), [("mtp.", "has no MTP weights"), ("mtp.fc", "lacks the weights mtp.fc")]
)
def test_a_lost_mtp_weight_is_named(ask, tmp_path, lost, words):
    config, weights = checkpoints.read(tiny(MOE))
    kept = {name: weight for name, weight in weights.items() if not name.startswith(lost)}
    mtp.save(tmp_path, config, kept, beside=tiny(MOE))
    assert_refused(ask(MTP, model=str(tmp_path)), words)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [".language_model.", ".layers."])
def test_experts_may_be_saved_as_one_tensor_a_layer(tmp_path, stacked):
    """The target's alone, or the MTP layer's too."""
    config, weights = checkpoints.read(tiny(MOE))
    layers = {n.partition(".experts.")[0] for n in weights if ".experts.0." in n and stacked in n}
    for layer in layers:
        gate, up, down = (
            torch.stack([weights.pop(f"{layer}.experts.{n}.{part}_proj.weight") for n in range(8)])
            for part in ("gate", "up", "down")
        )
        weights[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        weights[f"{layer}.experts.down_proj"] = down
    mtp.save(tmp_path, config, weights, beside=tiny(MOE))
    with Engine(str(tmp_path), MTP, enforce_eager=True) as engine:
        run = engine.generate(PROMPTS[1:2], max_tokens=12, ignore_eos=True)
    assert len(layers) >= 4 and run.tokens == references.greedy(tiny(MOE), PROMPTS[1:2], 12)
    text = PROMPTS[1] + run.tokens[0]
    assert run.drafts[0][4] == references.drafts(MTP, text, 4, tiny(MOE))


@pytest.mark.parametrize(
    ("requests", "kept"), [(16, 16), pytest.param(160, 0, marks=pytest.mark.slow)]
)
def test_memory_is_one_state_a_request_or_prefix_however_full_the_batch(requests, kept):
    options = {"max_num_seqs": requests, "num_gpu_blocks_override": 2 * requests}
    options["enable_prefix_caching"] = kept > 0
    prompts = [[3 + n % 7, 9, 8] * 2 for n in range(requests)]
    with Engine(tiny(DENSE), MTP, enforce_eager=True, **options) as engine:
        run = engine.generate(prompts, max_tokens=6, ignore_eos=True)
        held = engine.run(bytes_held)
    assert held == (requests + 1 + kept) * 2 * StateSizes(2, 4, 32, 64, 4, 4).bytes(4)
    assert run.tokens == references.greedy(tiny(DENSE), prompts, 6)


@pytest.mark.slow
def test_a_server_answers_text_and_refuses_an_image():
    image = base64.b64encode(b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\0;").decode()
    parts = [{"type": "text", "text": "What is it?"}]
    picture = {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{image}"}}
    flags = ("--spec-method=mtp", "--spec-tokens=3")
    with servers.serving(tiny(DENSE), *flags, ASCEND_SPEC_REHEARSAL="0") as server:
        refused, served = (
            server.post(
                "/v1/chat/completions",
                {"messages": [{"role": "user", "content": each}], "max_tokens": 4},
            )
            for each in ([*parts, picture], parts)
        )
    assert (refused.status_code, served.status_code) == (400, 200)
    assert "for text alone" in refused.text


def stream_input(llm):
    from vllm import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def turns():
        yield

    engine = AsyncLLM.__new__(AsyncLLM)
    engine.vllm_config = llm.llm_engine.vllm_config
    engine.model_config = llm.llm_engine.model_config
    asyncio.run(engine._add_streaming_input_request("0", turns(), SamplingParams()))


@pytest.mark.slow
def test_streamed_input_is_refused():
    with (
        Engine(tiny(DENSE), enforce_eager=True) as engine,
        pytest.raises(EngineError, match="cannot take streamed input"),
    ):
        engine.run(stream_input)
