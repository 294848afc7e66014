"""EAGLE and EAGLE-3, whose one-layer head continues the target's hidden states."""

from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.methods.head import Head


class EagleProposer(Head, EagleSpeculator):
    name = Method.EAGLE


class Eagle3Proposer(EagleProposer):
    name = Method.EAGLE3
