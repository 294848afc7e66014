"""Requests drawn from a server's own OpenAPI schema, with values at and past each limit."""

import random

VOCAB, CONTEXT = 512, 512
EDGES = [0, 1, -1, 2, 7, 20, 21, 128, CONTEXT - 1, CONTEXT]
EDGES += [sign * 2**bits + off for bits in (31, 63, 64) for sign in (1, -1) for off in (0, -1)]
NUMBERS = [0, 1e-300, 1e-30, 1e-6, 0.5, 1, 1.5, 2, 2.01, -2, 1e30, 1e308]
NUMBERS += [float("inf"), float("nan")]
TEXTS = ["", " ", "a", "a b a b a b", "\0", "\ud800", "\U0001f600", "{", "[a-c]+", "7", "x" * 3000]
SIZES = [0, 1, 1, 1, 2, 3]
PLAIN_JSON = [None, True, 3, 0.5, "a", [], [1], {}, {"type": "object"}, {"type": "integer"}]


def _tokens(count):
    return [token % VOCAB for token in range(count)]


# The limits that the schema does not state, and values that get past vLLM's first checks.
KNOWN = {
    "prompt": ["a b a b a", *([5] * n for n in (1, 200, CONTEXT - 9, CONTEXT)), [[3], [VOCAB]]],
    "n": [0, 1, 2, 3, 40, 16385, 2**64],
    "max_tokens": [0, 1, 2, 9, 9, 30, CONTEXT, 2**63],
    "min_tokens": [0, 1, 5, 2**31, 2**63],
    "logit_bias": [dict.fromkeys(map(str, range(n)), -100) for n in (1, VOCAB, VOCAB + 1)],
    "allowed_token_ids": [[0], [VOCAB], *map(_tokens, (0, 3, 1024, 1025))],
    "stop_token_ids": [[VOCAB], *(_tokens(n + 3)[3:] for n in (1, 127, 128, 129))],
    "logprob_token_ids": list(map(_tokens, (1, 20, 128, 129))),
    "bad_words": [["a"], ["a b"], ["a " * 600], *([f"w{i}" for i in range(n)] for n in (60, 129))],
    "stop": ["a", list("abcd"), list("abcde")],
    "cache_salt": ["a", "b", "s" * 3000],
    "vllm_xargs": [{"num_speculative_tokens": cap} for cap in (0, 1, 15, 2**63, -1, "a", [1])],
    "structured_outputs": [{"regex": "[ab]{9}"}, {"choice": ["a", "b"]}, {"json_object": True}],
    "messages": [[{"role": "user", "content": "a b a b a"}]],
}
ROUTES = {"/v1/completions": "prompt", "/v1/chat/completions": "messages"}


class Fuzzer:
    def __init__(self, openapi, seed):
        self._openapi, self._random = openapi, random.Random(seed)

    def _resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self._openapi["components"]["schemas"][name] if name else schema

    def _value(self, schema, depth=0):
        schema, pick = self._resolved(schema), self._random.choice
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(pick([o for o in options if o.get("type") != "null"]), depth)
        if "const" in schema or "enum" in schema:
            return pick(schema.get("enum") or [schema["const"]])
        kind, size = schema.get("type"), pick(SIZES) * (depth < 5)
        if kind in ("integer", "number"):
            bounds = [v for k, v in schema.items() if k.lower().endswith(("minimum", "maximum"))]
            near = [int(bound) + off for bound in bounds for off in (-1, 0, 1)]
            return pick(near + (EDGES + EDGES[:8] * 2 if kind == "integer" else NUMBERS))
        if kind == "array":
            return [self._value(schema.get("items", {}), depth + 1) for _ in range(size)]
        if kind == "object" and schema.get("properties"):
            fields = schema["properties"]
            names = [*schema.get("required", ()), *self._random.choices(list(fields), k=size)]
            return {name: self._value(fields[name], depth + 1) for name in names}
        if kind == "object":
            values = schema.get("additionalProperties")
            values = values if isinstance(values, dict) else {}
            return {pick(TEXTS): self._value(values, depth + 1) for _ in range(size)}
        return pick({"string": TEXTS, "boolean": [True, False]}.get(kind, PLAIN_JSON))

    def request(self):
        """A good one with a few fields changed, so that many reach the engine."""
        pick, chance = self._random.choice, self._random.random
        route, text = pick(list(ROUTES.items()))
        body = self._openapi["paths"][route]["post"]["requestBody"]["content"]["application/json"]
        fields = self._resolved(body["schema"])["properties"]
        request = {text: KNOWN[text][0], "max_tokens": 9, "stream": chance() < 0.3}
        names = self._random.sample(list(fields), pick([1, 1, 2, 3]))
        names += self._random.sample([name for name in KNOWN if name in fields], pick([0, 1, 2]))
        for name in names:
            known = name in KNOWN and (chance() < 0.8 or name == "n")  # n = 500 is only slow
            request[name] = pick(KNOWN[name]) if known else self._value(fields[name])
        return route, request
