"""Multi-token prediction, which runs a layer of the target's checkpoint once per draft token."""

from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.head import Head


class MtpProposer(Head, MTPSpeculator):
    name = Method.MTP
