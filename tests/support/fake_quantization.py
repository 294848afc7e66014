"""Compares a W8A8 engine's replies with its float weights' under fake quantization."""

from tests.support import quantized, references

COUNT = 24
DECODE = {"max_tokens": COUNT, "ignore_eos": True, "logprobs": 0}


def texts_of(run):
    return [
        each.prompt_token_ids + reply for each, reply in zip(run.outputs, run.tokens, strict=True)
    ]


def against(run, tables):
    """Returns the reference's best tokens along the run's replies, and the worst logprob error."""
    best, errors = [], []
    for output, reply, table in zip(run.outputs, run.tokens, tables, strict=True):
        rows = table[-COUNT - 1 : -1]
        best.append(rows.argmax(dim=1).tolist())
        for row, token, given in zip(rows, reply, output.outputs[0].logprobs, strict=True):
            errors.append(abs(float(row[token]) - given[token].logprob))
    return best, max(errors)


def assert_fake_quantized(engine, source, layout, prompts):
    engine.run(quantized.rounded_rows)
    run = engine.generate(prompts, **DECODE)
    texts, rows = texts_of(run), engine.run(quantized.rounded_rows)
    best, error = against(run, quantized.fake_log_probabilities(source, layout, texts, rows))
    assert run.tokens == best and error < 1e-3
    _, from_floats = against(run, [references.log_probabilities(source, text) for text in texts])
    assert from_floats > 2e-2
    return run
