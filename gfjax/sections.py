"""`Section`: a part of a config, validated so that an error names the key and the fix."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gfjax.errors import GfjaxError, unknown

Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _whole_floats_count(cls, data: dict[str, object]) -> dict[str, object]:
        """`steps: 1e3` is a thousand steps."""
        return {
            k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in data.items()
        }


S = TypeVar("S", bound=Section)


def read_section(kind: type[S], data: object, name: str) -> S:
    """Validates one section. An error names the key and the fix."""
    if not isinstance(data, dict | None):
        raise GfjaxError(
            f"{name}: expected keys, such as {', '.join(kind.model_fields)}; got {data!r}"
        )
    try:
        return kind.model_validate(data or {})
    except ValidationError as failure:
        error = failure.errors()[0]
    if not error["loc"]:
        raise GfjaxError(f"{name}: {error['ctx']['error']}")
    key = error["loc"][0]
    if error["type"] in ("extra_forbidden", "invalid_key"):
        raise GfjaxError(f"{name}: {unknown('key', key, kind.model_fields)}")
    expected = error["msg"].replace("Input should", "it should")
    if description := kind.model_fields[str(key)].description:
        expected = f"it should be {description}"
    raise GfjaxError(
        f"{name}.{key}: got {error['input']!r}, but {expected[0].lower()}{expected[1:]}"
    )
