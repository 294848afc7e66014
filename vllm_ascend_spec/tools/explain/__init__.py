"""`vllm-ascend-spec explain` says what `vllm serve` would do, with no weights and no device.

The fields of these classes are those of `explain --json`.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Feature:
    on: bool
    available: bool  # It is on, or one of our own settings would turn it on.
    reason: str
    awaits_probe: bool = False  # It also needs a probe of the device to pass at start-up.


@dataclass(frozen=True)
class Graphs:
    """The batch sizes at which a graph verifies drafts of one length."""

    draft_length: int
    batch_sizes: list[int]
    platform_batch_sizes: list[int]  # Those that the platform captures without this package.


@dataclass
class Explanation:
    model: str
    mode: str  # "alone" or "guest"
    platform: str  # Whose guest we are, or "npu" or "host" for our own device.
    verdict: str = ""
    starts: bool = False
    speculating: bool = False
    method: str | None = None
    drafter: str | None = None
    method_draft_length: int | None = None
    max_draft_length: int | None = None
    features: dict[str, Feature] = field(default_factory=dict)
    graphs: list[Graphs] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    # With speculation off, the speculative config of the checkpoint's own MTP layer.
    suggested_config: dict[str, object] | None = None
    warnings: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
