"""Lets another package add a method."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    register_speculative_method,
)

from vllm_ascend_spec.speculation.proposer import Proposer


def register_proposer(proposer: type[Proposer], config: type = SpeculatorConfig) -> None:
    """Offers `proposer` as the method `proposer.name`. Call it from a vLLM general plugin.

    `config` is the vLLM `SpeculatorConfig` that the method behaves like.
    """
    members = {
        "speculator_class": f"{proposer.__module__}.{proposer.__qualname__}",
        "supported_options": config.supported_options | {"speculator_options"},  # type: ignore[attr-defined]
    }
    register_speculative_method(str(proposer.name), type(config.__name__, (config,), members))
