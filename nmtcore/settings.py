"""The base class of the typed settings, and its validation messages."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import pydantic

from nmtcore.errors import UserError


class Settings(pydantic.BaseModel):
    """An immutable, validated group of settings that rejects unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: object, strict: bool = False) -> Self:
        """Validate `values`, or raise a UserError that names each invalid key."""
        try:
            return cls.model_validate(values, strict=strict or None)
        except pydantic.ValidationError as error:
            raise UserError(
                "; ".join(cls._format_error(error_details) for error_details in error.errors())
            ) from None

    @classmethod
    def iter_dotted_keys(cls) -> Iterator[str]:
        """Yield every key of this class and its nested sections, as in `train.steps`."""
        for name, field in cls.model_fields.items():
            yield name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from (f"{name}.{key}" for key in field.annotation.iter_dotted_keys())

    @classmethod
    def _format_error(cls, error_details: Mapping[str, Any]) -> str:
        key = ".".join(map(str, error_details["loc"]))
        if error_details["type"] == "extra_forbidden":
            nearest_key = find_nearest_key(key, cls.iter_dotted_keys())
            is_in_list = any(isinstance(part, int) for part in error_details["loc"])
            suggestion = nearest_key.split(".")[-1] if is_in_list else nearest_key
            return f"unknown key '{key}'; did you mean '{suggestion}'?"
        message = error_details["msg"].removeprefix("Value error, ")
        if error_details["type"] not in ("value_error", "missing"):
            message += f", not {error_details['input']!r:.60}"
        return f"{key}: {message}" if key else message


def find_nearest_key(key: str, valid_keys: Iterable[str]) -> str:
    """Return the entry of `valid_keys` that is most similar to `key`.

    The last dotted component has double weight, because a correct name is often in the wrong section.
    """

    def compute_similarity(candidate: str) -> float:
        full_ratio = difflib.SequenceMatcher(None, key, candidate).ratio()
        last_part_ratio = difflib.SequenceMatcher(None, key.split(".")[-1], candidate.split(".")[-1]).ratio()
        return full_ratio + 2 * last_part_ratio

    return max(valid_keys, key=compute_similarity)
