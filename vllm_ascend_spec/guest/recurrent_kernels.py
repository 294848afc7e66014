"""Tries vllm-ascend's two operators for the gated delta rule on drafts that get shorter.

Both keep a state for each row of a step, and begin the next step from that of the last accepted
row. Older releases give up if that row lies beyond the new step's rows, and vllm-ascend pins no
release. The calls here are those of its layer, in `attention/gdn.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

# The largest error of a row, as a share of its norm. Rounding to bfloat16 gives under 0.01, and a
# state that is one token out gives over 0.2.
_TOLERANCE = 0.05
_KEY_HEADS = 2
_REQUESTS = 2
_FUSED_HEAD_SIZE = 128  # The layer uses the operator's fused form only at this size, in bfloat16.


@dataclass(frozen=True)
class Layer:
    """What the operators see of a model's recurrent layer, apart from its number of heads."""

    max_rows: int  # A request's rows at the ceiling.
    key_size: int
    value_size: int
    values_per_key: int  # So many value heads share a key head.
    conv_width: int
    dtype: torch.dtype
    conv_state_dtype: torch.dtype
    state_dtype: torch.dtype

    @classmethod
    def of(cls, config: VllmConfig) -> "Layer":
        model, cache = config.model_config, config.cache_config
        text = model.hf_text_config
        conv_state_dtype, state_dtype = MambaStateDtypeCalculator.gated_delta_net_state_dtype(
            model.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        )
        return cls(
            max_rows=config.num_speculative_tokens + 1,
            key_size=text.linear_key_head_dim,
            value_size=text.linear_value_head_dim,
            values_per_key=text.linear_num_value_heads // text.linear_num_key_heads,
            conv_width=text.linear_conv_kernel_dim,
            dtype=model.dtype,
            conv_state_dtype=conv_state_dtype,
            state_dtype=state_dtype,
        )


@dataclass(frozen=True)
class _Step:
    """One step of the trial. Its tokens are numbered through the whole trial."""

    tokens: slice
    rows: list[int]  # [requests]
    last_accepted: list[int]  # [requests]; the rows that the step before accepted
    texts: list[list[int]]  # [tokens]; the text that ends with each token, less what was rejected


def _steps(max_rows: int) -> list[_Step]:
    """Returns steps whose rows fall below what was accepted, and then rise again."""
    shorter = max(max_rows - 2, 1)
    # For each step and request, its rows and how many of them are accepted.
    script = [
        [(max_rows, max_rows), (max_rows, max_rows - 1)],
        [(1, 1), (shorter, shorter)],
        [(max_rows, 1), (1, 1)],
    ]
    steps, end = [], 0
    kept: list[list[int]] = [[] for _ in range(_REQUESTS)]
    last_accepted = [1] * _REQUESTS
    for requests in script:
        start, texts = end, []
        for text, (rows, accepted) in zip(kept, requests, strict=True):
            texts += [[*text, *range(end, end + row + 1)] for row in range(rows)]
            text += range(end, end + accepted)
            end += rows
        steps.append(_Step(slice(start, end), [rows for rows, _ in requests], last_accepted, texts))
        last_accepted = [accepted for _, accepted in requests]
    return steps


class _Trial:
    """Runs each operator through the steps, beside a plain computation from each whole text."""

    def __init__(self, gdn: ModuleType, layer: Layer, device: torch.device) -> None:
        self._gdn, self._layer, self._device = gdn, layer, device
        self._steps = _steps(layer.max_rows)
        self._num_tokens = self._steps[-1].tokens.stop
        self._value_heads = _KEY_HEADS * layer.values_per_key
        self._generator = torch.Generator().manual_seed(0)
        # [requests, max_rows] of the slot for each row's state. Slot 0 stands for none.
        self._slots = 1 + torch.arange(_REQUESTS * layer.max_rows).view(_REQUESTS, -1)

    def convolution_is_right(self) -> bool:
        layer = self._layer
        channels = 2 * _KEY_HEADS * layer.key_size + self._value_heads * layer.value_size
        inputs = self._uniform(-1, 1, self._num_tokens, channels)
        weight = self._uniform(-1, 1, layer.conv_width, channels)
        window = layer.conv_width - 1 + layer.max_rows - 1
        states = self._states(layer.conv_state_dtype, window, channels)

        def run(step: _Step) -> Tensor:
            rows = self._upload(inputs[step.tokens])
            return self._gdn.causal_conv1d_update(
                rows,
                states,
                self._upload(weight),
                bias=None,
                activation="silu",
                conv_state_indices=self._integers(self._slots[:, 0].tolist()),
                num_accepted_tokens=self._integers(step.last_accepted),
                query_start_loc=self._integers([0, *accumulate(step.rows)]),
                max_query_len=layer.max_rows,
                null_block_id=0,
                out=torch.zeros_like(rows),
            )

        def expect(text: list[int]) -> Tensor:
            last = text[-layer.conv_width :]
            return F.silu((inputs[last] * weight[-len(last) :]).sum(0))

        return self._agree(run, expect)

    def delta_rule_is_right(self, is_fused: bool) -> bool:
        """In the fused form, the operator itself normalizes queries and keys and gates."""
        layer, heads = self._layer, self._value_heads
        # Keys that point much the same way make each token overwrite the last, so errors show.
        raw_q, raw_k = self._uniform(0, 1, 2, self._num_tokens, _KEY_HEADS, layer.key_size)
        v = self._uniform(-1, 1, self._num_tokens, heads, layer.value_size)
        raw_g, raw_beta = self._uniform(-1, 0, 2, self._num_tokens, heads)
        a_log, dt_bias = self._uniform(-2, -1, 2, heads)
        q, k = F.normalize(raw_q, dim=-1), F.normalize(raw_k, dim=-1)
        g, beta = -a_log.exp() * F.softplus(raw_g + dt_bias), raw_beta.sigmoid()
        scale = layer.key_size**-0.5
        states = self._states(layer.state_dtype, heads, layer.value_size, layer.key_size)

        if is_fused:
            inputs = [self._upload(each) for each in (raw_q, raw_k, v, raw_g, raw_beta)]
            fusion = {
                "use_qk_l2norm_in_kernel": True,
                "use_gate_in_kernel": True,
                "use_beta_sigmoid_in_kernel": True,
                "A_log": a_log.to(self._device),
                "dt_bias": dt_bias.to(self._device),
            }
        else:
            inputs = [*map(self._upload, (q, k, v)), g.to(self._device), self._upload(beta)]
            fusion = {}

        def run(step: _Step) -> Tensor:
            queries, keys, values, decays, gates = (each[step.tokens].clone() for each in inputs)
            return self._gdn.recurrent_gated_delta_rule(
                queries,
                keys,
                values,
                states,
                g=decays,
                beta=gates,
                scale=scale,
                actual_seq_lengths=self._integers([0, *step.rows]),
                ssm_state_indices=self._integers(self._slots.tolist()),
                num_accepted_tokens=self._integers(step.last_accepted),
                **fusion,
            )

        # [tokens, heads, key_size, 1]
        queries, keys = (x.repeat_interleave(layer.values_per_key, 1)[..., None] for x in (q, k))

        def expect(text: list[int]) -> Tensor:
            state = torch.zeros(heads, layer.value_size, layer.key_size)
            for token in text:
                state *= g[token, :, None, None].exp()
                surprise = v[token, ..., None] - state @ keys[token]
                state += beta[token, :, None, None] * surprise * keys[token].mT
            return state @ queries[text[-1]] * scale

        return self._agree(run, expect)

    def _agree(self, run: Callable[[_Step], Tensor], expect: Callable[[list[int]], Tensor]) -> bool:
        found = torch.cat([run(step).cpu().float().flatten(1) for step in self._steps])
        wanted = torch.stack([expect(text).flatten() for s in self._steps for text in s.texts])
        return bool(((found - wanted).norm(dim=1) <= _TOLERANCE * wanted.norm(dim=1)).all())

    def _uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Returns float32 values on the host, which the model's dtype holds exactly."""
        values = torch.empty(shape).uniform_(low, high, generator=self._generator)
        return values.to(self._layer.dtype).float()

    def _upload(self, values: Tensor) -> Tensor:
        return values.to(self._layer.dtype).to(self._device)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _states(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(1 + self._slots.numel(), *shape, dtype=dtype, device=self._device)


def wrong_operators(layer: Layer, device: torch.device) -> Iterator[str]:
    """Yields the name of each operator that gives a wrong result when a draft gets shorter."""
    from vllm_ascend.attention import gdn

    trial = _Trial(gdn, layer, device)
    if not trial.convolution_is_right():
        yield "causal_conv1d_update"
    may_fuse = (
        layer.dtype == torch.bfloat16
        and layer.key_size == layer.value_size == _FUSED_HEAD_SIZE
        and gdn._supports_fused_recurrent_gdn()
    )
    if not all(trial.delta_rule_is_right(is_fused) for is_fused in {False, may_fuse}):
        yield "recurrent_gated_delta_rule"
