"""Reads the command line of `vllm serve` with vLLM's own parser, `--config` files included."""

import json
from argparse import Namespace
from functools import cache
from pathlib import Path
from typing import NoReturn

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_ascend_spec.logs import reason


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # argparse would print hundreds of flags, and exit.


@cache
def _parser() -> FlexibleArgumentParser:
    parser = _Parser(prog="vllm")
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    return parser


def parse(arguments: list[str]) -> Namespace:
    """Returns what `vllm serve` makes of its arguments. They may start with those two words."""
    if arguments[:2] == ["vllm", "serve"]:
        arguments = arguments[2:]
    parser = _parser()
    try:
        flags = parser.parse_args(["serve", *arguments])
    except ValueError as error:
        raise ValueError(f"`vllm serve` cannot read its flags: {reason(error)}") from None
    except Exception as error:  # vLLM checks neither a --config file nor a dotted flag's value.
        where = "its flags"
        remedy = "Give each flag a value."
        if "--config" in arguments[:-1]:
            where += f" or {arguments[arguments.index('--config') + 1]}"
            remedy = "Give --config one YAML file in UTF-8, with lines like `max-num-seqs: 16`."
        raise ValueError(f"`vllm serve` cannot read {where}: {error}\n{remedy}") from None
    if flags.model_tag is not None:
        flags.model = flags.model_tag
    elif "--config" not in arguments:  # With a file, vLLM itself insists on a model.
        raise ValueError("Name a model, as the first argument or as `model` in a --config file.")
    _check_folder(flags.model)
    return flags


def _check_folder(model: str) -> None:
    """Refuses a local model that vLLM would take for a Hub's, or whose config is not JSON."""
    path = Path(model)
    config = path / "config.json"
    if not model or (model.startswith(("/", ".", "~")) and not path.exists()):
        raise ValueError(
            f"There is no folder {model!r}. Name the one with the model's config.json."
        )
    if path.is_file() and path.suffix == ".json":
        raise ValueError(f"{model} is a file. Name the folder that holds the model's config.json.")
    if path.is_dir() and not config.exists() and not (path / "params.json").exists():
        raise ValueError(f"{model} has no config.json. Copy the model's into it.")
    if not config.is_file():
        return
    try:
        found = json.loads(config.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"vLLM cannot read {config}: {error}. Save it as JSON, in UTF-8 with no BOM."
        ) from None
    if not isinstance(found, dict):
        raise ValueError(f"{config} is not a JSON object. Copy the model's own file again.")
