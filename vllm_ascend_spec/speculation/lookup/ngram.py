"""N-gram lookup, which continues the latest earlier occurrence of a request's last few tokens."""

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.lookup.matching import ngram_match
from vllm_ascend_spec.speculation.lookup.proposer import LookupProposer, best_matches


class NgramProposer(LookupProposer, NgramGPUSpeculator):
    name = Method.NGRAM

    def count_found(self, batch: InputBatch) -> Tensor:
        starts = ngram_match(best_matches(self, batch), self.max_model_len)
        return (self.req_states.total_len.gpu[batch.idx_mapping] - starts) * (starts > 0)

    def match_sizes(self, batch: InputBatch) -> Tensor:
        return (best_matches(self, batch) - 1).clamp(min=0) // (self.max_model_len + 1)
