"""Norms, the activation, the rotary embedding and the sampler's filter."""

import torch

from tests.support.vendor_engine.operators.rules import (
    C_ASCEND,
    INDICES,
    TORCH_NPU,
    implemented,
    operator,
    require,
)
from vllm_ascend_spec.ascend.ops.operators.add_rms_norm import add_rms_norm
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm
from vllm_ascend_spec.ascend.ops.operators.rotary import rotary
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import top_k_top_p


def normed(x, gamma, epsilon):
    """Returns the RMS norm and the factor that it took. The kernels compute in float32."""
    wide = x.float()
    factor = (wide.square().mean(dim=-1, keepdim=True) + epsilon).rsqrt()
    return (wide * factor * gamma).to(x.dtype).contiguous(), factor


@operator(TORCH_NPU)
def npu_rms_norm(self, gamma, epsilon=1e-6):
    """The rules are those of our `rms_norm`."""
    rms_norm.check({"x": self, "gamma": gamma})
    return normed(self, gamma, epsilon)


@operator(C_ASCEND)
def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    """It adds 1 to the weight. The rules are those of our `rms_norm`."""
    rms_norm.check({"x": x, "gamma": gamma})
    return normed(x, 1 + gamma.float(), epsilon)


@operator(TORCH_NPU)
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    """The rules are those of our `add_rms_norm`."""
    add_rms_norm.check({"x": x1, "residual": x2, "gamma": gamma})
    total = (x1 + x2).contiguous()
    return *normed(total, gamma, epsilon), total


@operator(C_ASCEND)
def npu_add_rms_norm_bias(x1, x2, gamma, beta=None, epsilon=1e-6):
    """vllm-ascend's copy of `npu_add_rms_norm`, which also adds a bias."""
    like_gamma = beta is None or (beta.shape, beta.dtype) == (gamma.shape, gamma.dtype)
    require(like_gamma, "the bias has the weight's shape and type")
    result, factor, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return (result if beta is None else result + beta), factor, total


@operator(TORCH_NPU)
def npu_swiglu(self, dim=-1):
    """The rules are those of our `swiglu`."""
    implemented(dim in (-1, self.dim() - 1), "the last dimension")
    swiglu.check({"x": self})
    return swiglu.formula(self.float()).to(self.dtype)


@operator(TORCH_NPU)
def npu_mrope(
    positions,
    query,
    key,
    cos_sin_cache,
    head_size,
    *,
    mrope_section=None,
    rotary_mode="half",
    cache_mode="default",
):
    """The rules are those of its page and our `rotary`."""
    implemented(not any(mrope_section or ()), "one position a token")
    require(positions.dtype in INDICES, "positions are int32 or int64")
    known = rotary_mode in ("half", "interleave") and cache_mode == "default"
    require(known, 'the mode is "half" or "interleave", on the default cache')
    tensors = {"positions": positions, "query": query, "key": key, "cos_sin": cos_sin_cache}
    rotary.check(tensors | {"head_size": head_size})
    rows, angles = torch.arange(len(positions)), cos_sin_cache[positions].float()
    interleaved = rotary_mode == "interleave"
    turned = rotary.formula(rows, query.float(), key.float(), angles, head_size, interleaved)
    return tuple(each.to(query.dtype) for each in turned)


@operator(TORCH_NPU)
def npu_top_k_top_p(logits, p=None, k=None):
    """The rules are those of our `top_k_top_p`. By its schema, either filter may be left out."""
    require(p is not None or k is not None, "p or k is given")
    rows, vocab = len(logits), logits.shape[-1]
    filters = {
        "top_p": logits.new_ones(rows) if p is None else p,
        "top_k": torch.full((rows,), vocab, dtype=torch.int32) if k is None else k,
    }
    top_k_top_p.check({"logits": logits} | filters)
    return top_k_top_p.formula(logits, **filters)


@operator(TORCH_NPU)
def _npu_matmul_add_fp32(x, weight, c):
    """It has no page. The worker calls it once to warm a library up, and drops the result."""
    c += x.T.float() @ weight.float()
