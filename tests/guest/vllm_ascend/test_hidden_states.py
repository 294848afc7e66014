"""As a guest, we leave `extract_hidden_states` to vllm-ascend."""

import pytest
import torch

from tests.support.hidden_states import connector, files_of, spec
from tests.support.vendor_engine import checkpoints, on_vllm_ascend


def _never_pin(llm):
    """The connector pins host memory, which takes an accelerator."""
    empty_like = torch.empty_like
    torch.empty_like = lambda like, pin_memory=False, **options: empty_like(like, **options)


def _states(folder, alone):
    target = checkpoints.target("qwen3")
    with on_vllm_ascend(
        target, spec([1, 2]), alone, kv_transfer_config=connector(folder)
    ) as engine:
        engine.run(_never_pin)
        (file,) = files_of(engine, engine.generate([[7, 8, 9]], max_tokens=1))
    return file["hidden_states"]


@pytest.mark.slow
def test_it_saves_the_same_states_with_us_as_alone(tmp_path):
    alone = _states(tmp_path, alone=True)
    assert alone.any()
    assert torch.equal(_states(tmp_path, alone=False), alone)
