"""What latent attention (MLA) needs around the fused attention itself."""

import torch

from tests.support.vendor_engine.operators import pages
from tests.support.vendor_engine.operators.attention import LATENT_SIZE, ROPE_SIZE
from tests.support.vendor_engine.operators.dense import normed
from tests.support.vendor_engine.operators.rules import (
    TORCH_NPU,
    implemented,
    operator,
    poison,
    require,
    require_halves,
)
from vllm_ascend_spec.ascend.ops.operators.operator import same_dtype


@operator(TORCH_NPU)
def npu_interleave_rope(x, cos, sin):
    """Turns adjacent pairs, and returns them as two halves. The rules are those of its page."""
    require_halves(x, cos, sin)
    require(x.dim() == 4 and x.shape[3] == ROPE_SIZE, "x is [batch, heads, rows, 64]")
    shapes = [(len(x), 1, rows, ROPE_SIZE) for rows in (1, x.shape[2])]
    require(cos.shape == sin.shape and cos.shape in shapes, "angles are [batch, 1, rows, 64]")
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


@operator(TORCH_NPU)
def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    index,
    k_cache,
    ckv_cache,
    *,
    c_kv_scale=None,
    epsilon=1e-5,
    cache_mode="Norm",
    is_output_kv=False,
):
    """Norms the latent, turns the rotary part, and caches both. The rules are those of its page."""
    implemented(cache_mode in ("PA", "PA_BNSD") and c_kv_scale is None, "a plain paged cache")
    require_halves(kv, gamma, k_cache, ckv_cache)
    shaped = kv.dim() == 4 and kv.shape[1::2] == (1, LATENT_SIZE + ROPE_SIZE)
    require(shaped and gamma.shape == (LATENT_SIZE,), "a row is a latent of 512 and a part of 64")
    require(index.dtype == torch.int64, "slots are int64")
    latent, _ = normed(kv[..., :LATENT_SIZE], gamma, epsilon)
    rope = npu_interleave_rope(kv[..., LATENT_SIZE:], cos, sin)
    rows = [each.view(-1, 1, each.shape[-1]) for each in (rope, latent)]
    pages.write(index, *zip((k_cache, ckv_cache), rows, strict=True))
    if not is_output_kv:
        rope, latent = poison(rope.shape, kv.dtype), poison(latent.shape, kv.dtype)
    return k_cache, ckv_cache, rope, latent


@operator(TORCH_NPU)
def npu_transpose_batchmatmul(
    input,
    weight,
    *,
    bias=None,
    scale=None,
    perm_x1=None,
    perm_x2=None,
    perm_y=None,
    batch_split_factor=1,
):
    """Returns [rows, batch, outputs]. The rules are those of its page."""
    implemented(bias is None and scale is None and batch_split_factor == 1, "the plain product")
    first, second = (tuple(order or (0, 1, 2)) for order in (perm_x1, perm_x2))
    orders = first in ((0, 1, 2), (1, 0, 2)) and second == (0, 1, 2)
    require(orders and tuple(perm_y or (1, 0, 2)) == (1, 0, 2), "only rows and batch change places")
    require(same_dtype(input, weight), "the input and the weight have one type")
    x = input.permute(first)
    require(x.shape[::2] == weight.shape[:2], "the weight is [batch, inputs, outputs]")
    batch, inputs, outputs = weight.shape
    require(inputs % 16 == outputs % 16 == 0, "inputs and outputs are multiples of 16")
    stride = inputs * (batch if first[0] else 1)
    require(max(batch, stride, outputs) < 65_536, "no stride reaches 65,536")
    return (x.float() @ weight.float()).transpose(0, 1).to(x.dtype).contiguous()


@operator(TORCH_NPU)
def npu_attention_update(lse, local_out, update_type):
    """Merges attention over parts of the keys. The rules are those of its page."""
    require(1 <= len(lse) == len(local_out) <= 16, "there are 1 to 16 pairs of parts")
    typed = same_dtype(*lse, among=(torch.float32,)) and same_dtype(*local_out)
    require(typed, "the log-sum-exps are float32, and the outputs have one type")
    totals, outputs = torch.stack(list(lse)), torch.stack(list(local_out))
    shaped = outputs.dim() == 3 and totals.shape == outputs.shape[:2]
    require(shaped and outputs.shape[2] in range(8, 513, 8), "a part is [rows, 8 to 512 in eights]")
    require(update_type in (0, 1), "the type of update is 0 or 1")
    merged = (totals.softmax(dim=0)[..., None] * outputs).sum(dim=0).to(outputs.dtype)
    return merged, (totals.logsumexp(dim=0) if update_type else poison(lse[0].shape, torch.float32))
