"""Resolves settings as `vllm serve` would, with no engine behind them."""

import os

NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
CONFIG, DRAFTER, LENGTH = (f"OPTION_SPECULATIVE_{n}" for n in ("CONFIG", "DRAFT_MODEL", "LENGTH"))


def configure(llm, model, flags, env, options):
    """Returns the (method, length) of `vllm serve` or `vllm.LLM`, or "refused", and the log."""
    import contextlib
    import io
    import logging

    from vllm import AsyncEngineArgs as EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    printed = io.StringIO()
    logging.getLogger("vllm").addHandler(handler := logging.StreamHandler(printed))
    os.environ.update(env)
    try:
        args = EngineArgs(model, **options)
        if flags:
            parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
            parser.add_argument("--config")
            with contextlib.redirect_stderr(printed):
                args = EngineArgs.from_cli_args(parser.parse_args(["--model", model, *flags]))
        spec = args.create_engine_config().speculative_config
        found = spec and (spec.custom_method or spec.method, spec.num_speculative_tokens)
        return found, printed.getvalue()
    except (ValueError, SystemExit) as error:
        return "refused", f"{error} {printed.getvalue()}"
    finally:
        logging.getLogger("vllm").removeHandler(handler)
        for name in env:
            del os.environ[name]


def assert_refused(outcome, *words):
    assert outcome[0] == "refused", outcome
    for word in words:
        assert word in outcome[1]


def without(weights, *names):
    return {name: weight for name, weight in weights.items() if name not in names}
