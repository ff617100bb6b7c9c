"""The base of every settings class: frozen, strict about names, with one clear error."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from distopt.errors import InputError
from distopt.names import unknown


class Options(BaseModel):
    """Each field is declared once, with its range and a docstring that the help shows."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._explain(error, values) from None

    @classmethod
    def _label(cls, field: str) -> str:
        """A field as the user spells it."""
        return field

    @classmethod
    def _explain(cls, error: ValidationError, values: dict[str, Any]) -> InputError:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            return cause
        if not first["loc"]:
            return InputError(f"{cause}.")
        field = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            return unknown("setting", cls._label(field), map(cls._label, cls.model_fields))
        if first["type"] == "missing":
            return InputError(f"The setting {cls._label(field)} is needed.")
        # A field of several types fails once for each.
        messages = [each["msg"] for each in error.errors() if each["loc"][:1] == (field,)]
        wanted = " or ".join(dict.fromkeys(m.removeprefix("Input should ") for m in messages))
        return InputError(
            f"{cls._label(field)}={values[field]!r:.80} is impossible: it must {wanted}."
        )
