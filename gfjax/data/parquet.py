"""Opens a Parquet file, which needs the extra `parquet`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gfjax.data.kinds import PARQUET, File
from gfjax.errors import GfjaxError


@contextlib.contextmanager
def parquet_file(file: File) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. Damage that shows while it is read is refused too."""
    file.check_signature(file.start(), PARQUET)
    try:
        import pyarrow.parquet
    except ImportError:
        raise GfjaxError(
            f"{file.name} is Parquet, which needs pyarrow; install gfjax with its `parquet` extra: "
            "pip install '.[parquet]'"
        ) from None
    try:
        # With a buffer, a row group is read bit by bit, however large it is.
        with pyarrow.parquet.ParquetFile(
            file.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as table:
            yield table
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise GfjaxError(
            f"{file.name} is cut off or damaged, or not Parquet ({str(error).strip()}); "
            "fetch it again, or correct its suffix"
        ) from None
