"""The `vllm-ascend-spec` command."""

import argparse
import os
import sys
from importlib.metadata import version

from vllm_ascend_spec.tools.bench import command as bench
from vllm_ascend_spec.tools.check import command as check
from vllm_ascend_spec.tools.check import isolation  # noqa: F401 (notes the environment before it changes)
from vllm_ascend_spec.tools.status import command as status


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend-spec", description="Speculative decoding for vLLM on Ascend NPUs."
    )
    parser.add_argument("--version", action="version", version=version("vllm-ascend-spec"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (check, bench, status):
        name = command.__name__.rpartition(".")[2]
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    options, options_for_vllm = parser.parse_known_args(arguments)
    if options_for_vllm and options.run is not bench.run:
        parser.error(f"unrecognized arguments: {' '.join(options_for_vllm)}")
    options.engine_flags = options_for_vllm
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        print(f"vllm-ascend-spec: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
