"""The forms in which a prediction may be given. `bench` reads them too, without importing vLLM."""

from typing import Literal

from pydantic import BaseModel, StrictInt, TypeAdapter


# These two models are the form that OpenAI's API gives a prediction.
class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Content(BaseModel):
    type: Literal["content"]
    content: str | list[_Part]


_FORMS: TypeAdapter[_Content | str | list[int]] = TypeAdapter(_Content | str | list[StrictInt])
OPENAIS_FORM = (
    '{"type": "content", "content": C}, where C is a string or a list of '
    '{"type": "text", "text": "..."}'
)


def parse_prediction(given: object) -> str | list[int]:
    """Returns a prediction's text or its token ids, or raises pydantic's `ValidationError`."""
    found = _FORMS.validate_python(given)
    if not isinstance(found, _Content):
        return found
    parts = found.content
    return parts if isinstance(parts, str) else "".join(part.text for part in parts)
