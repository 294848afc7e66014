"""The loads that the tuner is held to."""

from dataclasses import replace
from typing import NamedTuple

from tests.support.simulated_devices import CPU, DEEPSEEK, NPU, QWEN3_14B, QWEN3_32B, Drafter
from tests.support.simulation import Load, Text

USELESS, POOR, FAIR, GOOD = ((Text(rate),) for rate in (0.0, 0.35, 0.65, 0.85))
EDITS, NO_REPEATS = (Text(0.92, matches=0.7),), (Text(0.2, matches=0.05),)
MIXED = (Text(0.9), Text(0.6), Text(0.1), Text(0.75))
CAPS = (None, None, 0, None, None, None, None, 2)
WORKERS = replace(NPU, executor="mp")
SYNCHRONOUS_CPU = replace(CPU, asynchronous=False)
# As in tests/e2e/test_soak.py, the target drafts for itself, and replies are short.
SOAK = Load(
    "draft_model",
    16,
    (Text(1.0),),
    CAPS,
    116,
    15,
    tokens=500,
    device=CPU,
    drafter=Drafter(1, 1, 1),
)

ON_AN_NPU = {
    "draft model, good": Load("draft_model", 1, GOOD),
    "draft model, poor": Load("draft_model", 1, POOR),
    "draft model, useless": Load("draft_model", 1, USELESS),
    "draft model, fair": Load("draft_model", 8, FAIR),
    "draft model, useless, many": Load("draft_model", 64, USELESS),
    "draft model, good, many": Load("draft_model", 64, GOOD),
    "draft model, mixed, with caps": Load("draft_model", 16, MIXED, CAPS),
    "draft model, good, on a cached prefix": Load("draft_model", 16, GOOD, prompt=60, shared=16),
    "draft model, short replies to long prompts": Load(
        "draft_model", 32, GOOD, prompt=1500, reply=30
    ),
    "head": Load("eagle3", 1, FAIR),
    "head, in a worker process": Load("eagle3", 8, FAIR, device=WORKERS),
    "head, many": Load("eagle3", 64, FAIR),
    "head, mixed, with caps": Load("eagle3", 32, MIXED, CAPS),
    "head, a prefill in most steps": Load("eagle3", 64, GOOD, prompt=40, reply=40),
    "lookup, edits": Load("ngram", 1, EDITS),
    "lookup, edits, many": Load("ngram", 32, EDITS),
    "lookup, edits and chat": Load("ngram", 8, EDITS + NO_REPEATS),
    "lookup, no repeats": Load("ngram", 1, NO_REPEATS),
    "lookup, no repeats, many": Load("ngram", 64, NO_REPEATS),
}
ON_A_CPU = {
    f"cpu, {name}{'' if device.asynchronous else ', synchronous'}, {requests}": Load(
        method, requests, texts, prompt=50, reply=100, tokens=2000, device=device
    )
    for name, method, texts in [
        ("useless", "draft_model", USELESS),
        ("good", "draft_model", GOOD),
        ("no repeats", "ngram", NO_REPEATS),
        ("edits", "ngram", EDITS),
    ]
    for device in (CPU, SYNCHRONOUS_CPU)
    for requests in (1, 8)
}
# Such a reply ends before the tuner next decides.
ON_A_CPU["cpu, useless, short replies"] = replace(ON_A_CPU["cpu, useless, 1"], prompt=4, reply=4)
_ALSO_WHILE_BUSY = ("draft model, good", "draft model, useless", "head, in a worker process")
_ALSO_WHILE_BUSY += ("lookup, edits", "cpu, good, 1", "cpu, useless, 1", "cpu, edits, 1")
_ALSO_WHILE_BUSY += ("cpu, no repeats, 8",)
BUSY = {
    f"busy, {name}": replace((ON_AN_NPU | ON_A_CPU)[name], busy=True) for name in _ALSO_WHILE_BUSY
}


class Published(NamedTuple):
    load: Load
    length: int
    plain: float  # Milliseconds a token, for each request.
    speculating: float


# vllm-ascend's tutorial on suffix decoding, for HumanEval, gives the lengths and that 27% of the
# draft tokens are accepted. How often there is a match is fitted to the time of one request.
_SUFFIX = Load("ngram", 1, (Text(0.475, matches=0.75),), prompt=150, reply=2700, device=QWEN3_32B)
# xLLM's page on MTP gives the lengths. We assume that 80% are accepted, at later positions too,
# which leaves a fifth of a step for the head.
_MTP = Load("eagle3", 1, (Text(0.8),), prompt=2500, reply=1500, tokens=2000, device=DEEPSEEK)
_MTP = replace(_MTP, drafter=Drafter(0.2, 0.02, 0.06))
# vllm-ascend's issue 12890 gives that about 40% are accepted. We assume 3 draft tokens, so a step
# of the 0.6B drafter takes 62% of the target's. Then even one draft token loses, narrowly.
_LOSING = Load("draft_model", 1, (Text(0.61),), prompt=100, device=QWEN3_14B)
_LOSING = replace(_LOSING, drafter=Drafter(0.62, 0.7, 0.7))
PUBLISHED = {
    "Qwen3-32B, suffix, 1": Published(_SUFFIX, 3, 55.1, 37.9),
    "Qwen3-32B, suffix, 15": Published(replace(_SUFFIX, requests=15), 3, 61.6, 45.8),
    "Qwen3-32B, suffix, 26": Published(replace(_SUFFIX, requests=26), 3, 64.7, 50.9),
    "DeepSeek, MTP, 1": Published(_MTP, 1, 40.6, 28.3),
    "DeepSeek, MTP, 16": Published(replace(_MTP, requests=16), 1, 68.5, 57.0),
    "DeepSeek, MTP, 80": Published(replace(_MTP, requests=80), 1, 180.9, 152.2),
    "Qwen3-14B, a drafter that loses, 1": Published(_LOSING, 3, 45, 60),
}
AS_PUBLISHED = {name: row.load for name, row in PUBLISHED.items()}
