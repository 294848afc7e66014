"""The public interface for adding a method. See docs/adding-a-method.md."""

from vllm_ascend_spec.proposers.registry import register_proposer
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Proposer, Step

__all__ = ["NO_DRAFT", "Method", "Proposer", "Step", "register_proposer"]
