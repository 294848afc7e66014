"""What the speculation layer asks of a back end: our own device, or a platform whose guest we are.

The layer never asks which back end it has, only what that can do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.plugins import load_general_plugins

from vllm_ascend_spec.speculation.catalog import Method, Record
from vllm_ascend_spec.speculation.tuner.steps import StepModel

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu_worker import Worker

Settings = dict[str, Any]  # The keys of --speculative-config, ours included.


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do under one configuration."""

    # Why predicted outputs are not used, as a label of our metrics. It is None if they are.
    no_predictions_reason: (
        Literal["guest", "lossy_verification", "self_drafting", "watermark", "reference_kernels"]
        | None
    )
    # Our code runs in the worker, where it can keep the replies of different salts apart.
    applies_salts: bool
    # Why `with_lookup` would be refused. It is None if that could be set, whether or not it is.
    no_lookup_reason: str | None = None
    # Why `with_lookup` would not raise the ceiling above the drafter's k, or None if it would.
    no_longer_lookup_reason: str | None = None
    # A step's drafts may exceed the drafter's k only while it has at most so many rows in all.
    max_rows: int | None = None
    # Our kernels verify and look up. Under vLLM's rejection sampler, a seeded reply depends on the
    # draft lengths, and vLLM's lookup kernels are compiled anew for each size of search.
    has_our_kernels: bool = False
    # The runner takes NO_DRAFT for a missing draft token. Any other would embed it.
    accepts_missing_tokens: bool = False
    # The runner pads a batch to a graph itself, so requests may differ in their draft lengths.
    pads_uneven_batches: bool = False
    # The workers set the draft length, together with those of other data-parallel ranks. So the
    # scheduler makes room for the ceiling in every step, and the workers cut what was not drafted.
    workers_set_length: bool = False
    # The runner captures the proposer in its own graphs, so the proposer needs none of vLLM's.
    captures_drafting: bool = False


class CreateSpeculativeConfig(Protocol):
    def __call__(self, settings: Settings | None = None) -> SpeculativeConfig | None:
        """Has vLLM build its config. With no settings, it reads the flags as they were given."""


class LaterStepGraphs(Protocol):
    """Takes the place of vLLM's graph manager for a drafter's forward passes after its first."""

    def prepare(self, batch: "InputBatch | None") -> None:
        """Runs before each drafting, with the batch, or with None if no graph may be used."""


class EarlyExit(Protocol):
    """Leaves a stretch of work on a flag in device memory, eagerly and in a graph alike."""

    def scope(self) -> AbstractContextManager[None]:
        """Encloses the work that may be left. Scopes do not nest."""

    def leave_unless(self, flag: "torch.Tensor") -> None:
        """Skips the rest of the scope if the scalar `flag` is false."""


class Backend(ABC):
    max_draft_tokens: int  # The longest draft that it can verify.
    runs_block_heads: bool  # Our DFlash and DSpark run on it. They need our attention.
    # It reloads weights and sleeps by itself, and so must drop the KV cache that these outdate.
    manages_weights = False

    # In every process, when vLLM loads the plugin.

    @abstractmethod
    def install(self) -> None:
        """Registers whatever the back end adds to vLLM."""

    @abstractmethod
    def register_method(self, name: str, method: Method) -> None:
        """Offers our proposer for a method that vLLM has under the same name."""

    # In the user's process, in this order, while the configuration is resolved.

    @abstractmethod
    def create_engine_config(
        self, args: "EngineArgs", create: Callable[[], VllmConfig]
    ) -> VllmConfig:
        """Calls `create`, which is vLLM's own and in turn calls the next method."""

    @abstractmethod
    def create_speculative_config(
        self,
        args: "EngineArgs",
        create: CreateSpeculativeConfig,
        target: ModelConfig,
        parallel: ParallelConfig,
    ) -> SpeculativeConfig | None:
        """Gathers and checks the settings. Returns None if speculation is off."""

    @abstractmethod
    def relabel_head(self, record: Record, config: "PretrainedConfig") -> None:
        """Gives a head's config.json the architecture under which the back end builds it."""

    @abstractmethod
    def install_front_end(self, config: VllmConfig) -> None:
        """Adds the checks of requests that its workers need."""

    @abstractmethod
    def scheduler_class(self, config: VllmConfig) -> str | None:
        """Returns the name of our scheduler, or of the platform's if ours is stacked on it.
        Returns None to do without ours."""

    @abstractmethod
    def reason_to_fix_length(self, config: VllmConfig) -> str | None:
        """Returns why the draft length must not change, or None if it may."""

    def reason_to_stand_aside(self, config: VllmConfig) -> str | None:
        """Returns why `scheduler_class` does without our scheduler, or None if it does not."""
        return None

    def pending_probe(self, config: VllmConfig) -> str | None:
        """Returns what a worker has yet to show before the draft length may change, as a clause
        that can follow "if". Returns None if the configuration alone decides."""
        return None

    def vocabulary_problems(self, config: VllmConfig) -> list[str]:
        """Returns each refusal of the configured `draft_vocabulary` that needs the whole config."""
        return []

    @abstractmethod
    def finish_config(self, config: VllmConfig) -> None:
        """Runs once the `SpecConfig` is complete."""

    # In the scheduler and in the workers.

    @abstractmethod
    def capabilities(self, config: VllmConfig) -> Capabilities: ...

    @abstractmethod
    def step_model(self, config: VllmConfig) -> StepModel:
        """Returns what tells the tuner which graphs a step takes."""

    def reason_not_to_time(self, worker: "Worker") -> str | None:
        """Returns why this worker must not run made-up requests at start-up, or None if it may."""
        return None

    @abstractmethod
    def prepare_drafter(self, config: VllmConfig, model: "torch.nn.Module") -> None:
        """Runs when one of our proposers has loaded its weights."""

    @abstractmethod
    def later_step_graphs(
        self, config: VllmConfig, device: "torch.device"
    ) -> LaterStepGraphs | None:
        """Returns None to leave a drafter with vLLM's graph manager."""

    def early_exit(self) -> EarlyExit | None:
        """Returns None where the host would have to wait for the flag."""
        return None


_backend: Backend | None = None


def use_backend(backend: Backend) -> None:
    global _backend
    _backend = backend


def current_backend() -> Backend:
    """Returns this process's back end. vLLM builds our scheduler and our proposers from their
    names, so their constructors cannot be given it."""
    if _backend is None:
        load_general_plugins()
    if _backend is None:
        raise RuntimeError(
            "vLLM has not loaded the plugin of vllm-ascend-spec. Add ascend_spec to VLLM_PLUGINS."
        )
    return _backend
