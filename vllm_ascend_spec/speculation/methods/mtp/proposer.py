"""Multi-token prediction: a layer of the target's own checkpoint, run once for each draft."""

from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.head import Head


class MtpProposer(Head, MTPSpeculator):
    name = Method.MTP
