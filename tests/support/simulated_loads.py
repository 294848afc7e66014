"""The loads that the tuner is held to."""

from dataclasses import replace

from tests.support.simulated_devices import HOST, NPU
from tests.support.simulation import Load, Text

USELESS, POOR, FAIR, GOOD = ((Text(rate),) for rate in (0.0, 0.35, 0.65, 0.85))
EDITS, NO_REPEATS = (Text(0.92, matches=0.7),), (Text(0.2, matches=0.05),)
MIXED = (Text(0.9), Text(0.6), Text(0.1), Text(0.75))
CAPS = (None, None, 0, None, None, None, None, 2)
WORKERS = replace(NPU, executor="mp")
HOST_IN_STEP = replace(HOST, asynchronous=False)

ON_AN_NPU = {
    "good": Load("draft_model", 1, GOOD),
    "poor": Load("draft_model", 1, POOR),
    "useless": Load("draft_model", 1, USELESS),
    "fair": Load("draft_model", 8, FAIR),
    "useless, many": Load("draft_model", 64, USELESS),
    "good, many": Load("draft_model", 64, GOOD),
    "mixed, with caps": Load("draft_model", 16, MIXED, CAPS),
    "good, on a cached prefix": Load("draft_model", 16, GOOD, prompt=60, shared=16),
    "short replies to long prompts": Load("draft_model", 32, GOOD, prompt=1500, reply=30),
    "head": Load("eagle3", 1, FAIR),
    "head, in a worker process": Load("eagle3", 8, FAIR, device=WORKERS),
    "head, many": Load("eagle3", 64, FAIR),
    "head, mixed, with caps": Load("eagle3", 32, MIXED, CAPS),
    "head, a prefill in most steps": Load("eagle3", 64, GOOD, prompt=40, reply=40),
    "edits": Load("ngram", 1, EDITS),
    "edits, many": Load("ngram", 32, EDITS),
    "edits and chat": Load("ngram", 8, EDITS + NO_REPEATS),
    "no repeats": Load("ngram", 1, NO_REPEATS),
    "no repeats, many": Load("ngram", 64, NO_REPEATS),
}
ON_THE_HOST = {
    f"host, {name}{'' if device.asynchronous else ', in step'}, {requests}": Load(
        method, requests, texts, prompt=50, reply=100, tokens=1000, device=device
    )
    for name, method, texts in [
        ("useless", "draft_model", USELESS),
        ("good", "draft_model", GOOD),
        ("no repeats", "ngram", NO_REPEATS),
        ("edits", "ngram", EDITS),
    ]
    for device in (HOST, HOST_IN_STEP)
    for requests in (1, 3, 8)
}
