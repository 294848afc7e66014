"""Suffix decoding: the longest match in a request's history or in earlier replies."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec.catalog.methods import Method
from vllm_ascend_spec.proposers.lookup import LookupProposer


class SuffixProposer(LookupProposer, SuffixSpeculator):
    name = Method.SUFFIX

    def count_found(self, batch: Any) -> Tensor:
        return self.num_valid[: batch.num_reqs]
