"""The `data` section of a config."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from gfjax.errors import GfjaxError
from gfjax.sections import Count, Section


def _as_names(given: object) -> object:
    """One name or a list. YAML reads a name such as 2024 as a number."""
    names = given if isinstance(given, list) else [given]
    return [str(name) if isinstance(name, int | float) else name for name in names]


Columns = Annotated[list[str], BeforeValidator(_as_names)]


class Data(Section):
    path: str | None = None
    url: str | None = None
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    field: str | None = None  # the column that holds the text of a record; `text` by default
    dtype: str | None = None  # of the tokens in a .bin file that has no header
    bos: bool | None = None  # whether windows start with a BOS token; by default the tokenizer says
    target: Columns | None = None  # of a table
    ignore: Columns | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    eval_tokens: Count = 16384
    eval_examples: Count | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path is not None and self.url is not None:
            raise GfjaxError("give a path or a url, not both")
        if self.url is not None and self.sha256 is None:
            raise GfjaxError(
                "a url needs the file's sha256 beside it, so that runs can be repeated"
            )
        if self.sha256 is not None and self.path is None and self.url is None:
            raise GfjaxError("sha256 needs a path or a url to check")
        if self.target is not None and not (self.target and all(map(str.strip, self.target))):
            raise GfjaxError("target is the name of the column to predict, or a list of names")
        if self.ignore and self.target is None:
            raise GfjaxError("ignore names columns of a table, so it needs a target beside it")
        return self
