"""The proposers, and the interface for adding one: see docs/adding-a-method.md."""

from vllm_ascend_spec.catalog.methods import Method
from vllm_ascend_spec.proposers.interface import NO_DRAFT, Proposer, Step
from vllm_ascend_spec.proposers.registry import register_proposer

__all__ = ["NO_DRAFT", "Method", "Proposer", "Step", "register_proposer"]
