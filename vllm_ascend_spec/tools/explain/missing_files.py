"""Lets `explain` run without the files that only a server needs, and says what goes unchecked."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_spec.speculation.checkpoint import files

_TOKENIZER_FILES = ("*token*", "*.model", "vocab*", "tekken*")
_MODELSLIM, _MODELSLIM_DESCRIPTION = "ascend", "quant_model_description.json"


def unread_weights(model: str) -> Iterator[str]:
    if not files.is_local(model):
        yield f"The weights of {model}, since they are not in a folder here."


def unset_dependent_flags(flags: Namespace) -> Iterator[str]:
    """Unsets the flags that need a file that the model's folder lacks. Yields what is left out.

    A folder with weights is taken for the job's own, so a file that it lacks is a refusal.
    """
    yield from unread_weights(flags.model)
    folder = Path(flags.model)
    if not folder.is_dir() or files.is_local(flags.model):
        return
    if not flags.tokenizer and not any(any(folder.glob(each)) for each in _TOKENIZER_FILES):
        flags.skip_tokenizer_init = True
        flags.reasoning_parser, flags.reasoning_config = "", None
        yield "The tokenizer and what needs it, such as --reasoning-parser: the folder has none."
    names_code = any(b'"auto_map"' in each.read_bytes() for each in folder.glob("config.json"))
    if flags.trust_remote_code and names_code and not any(folder.glob("*.py")):
        flags.trust_remote_code = False
        yield "The checkpoint's own code: the folder has none, so vLLM's classes were used."
    if flags.quantization == _MODELSLIM and not (folder / _MODELSLIM_DESCRIPTION).exists():
        flags.quantization = None
        yield f"--quantization {_MODELSLIM}: the folder has no {_MODELSLIM_DESCRIPTION}."
