"""Verification on the CPU back end, by the C++ kernel in csrc/verify.h."""

from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Sampling, VerifyOutput
from vllm_ascend_spec.ascend.runtime.emulator.device import native


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    return VerifyOutput._make(
        native().verify.default(
            rows.logits,
            sampling.draft_logits,
            rows.inputs,
            rows.positions,
            rows.first_rows,
            rows.end_rows,
            rows.slots,
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.min_p,
            sampling.seeds,
            sampling.seeded,
            int(sampling.rule),  # torch converts an enum more slowly than an int
            rows.width,
            sampling.draft_temperature,
        )
    )
