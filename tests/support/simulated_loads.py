"""The loads that the tuner is held to."""

from dataclasses import replace

from tests.support.simulated_devices import CPU, NPU, Drafter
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
BUSY = {
    f"busy, {name}": replace(load, busy=True)
    for name, load in (ON_AN_NPU | ON_A_CPU).items()
    if name
    in (
        "draft model, good",
        "draft model, useless",
        "head, in a worker process",
        "lookup, edits",
        "cpu, good, 1",
        "cpu, useless, 1",
        "cpu, edits, 1",
        "cpu, no repeats, 8",
    )
}
