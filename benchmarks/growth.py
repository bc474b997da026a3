"""How time and memory grow with steps, arms, seeds and the data."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import cost_of_run
from benchmarks.timing import Row

_SPLITS = "{for: {e: [5, 6, 7, 8], m: [3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17]}"
# Each count goes from the quick start's to ten times that, with the others kept small.
ONE_ARM, ONE_SEED = "arms={gf16: gf16}", "seeds=1"
GROWN = {
    "steps": ([ONE_ARM], [ONE_ARM, "train.steps=3000"]),
    "arms": ([ONE_SEED], [ONE_SEED, f"arms={{a: {_SPLITS}, policy: e$em$m}}}}"]),
    "seeds": ([ONE_ARM], [ONE_ARM, "seeds=30"]),
}


def _lines(name: str, pattern: bytes, folder: Path) -> list[str]:
    lines = b"".join(pattern % (i, i % 97, i * (i % 97)) for i in range(40_000))
    with (folder / name).open("wb") as file:
        while file.tell() < 1e9:
            file.write(lines)
    return [f"data.path={folder / name}"]


def _images(folder: Path) -> list[str]:
    """Broadcast, since a command's peak memory begins at that of the process that starts it."""
    image, count = np.random.default_rng(0).random((32, 32, 3), np.float32), 82_000
    x = np.broadcast_to(image, (count, *image.shape))
    np.savez(folder / "images.npz", x=x, y=np.arange(count) % 10)
    return ["task=classify", "data=null", f"data.path={folder}/images.npz", "model.context=null"]


# Each writes its file, and gives the overrides that train on it.
LARGE = {
    "text": functools.partial(_lines, "long.txt", b"%d times %d is %d\n"),
    "JSON Lines": functools.partial(
        _lines, "long.jsonl", b'{"id": %d, "text": "%d times some number is %d, and so on."}\n'
    ),
    "images": _images,
}


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count, sizes in GROWN.items():
            cost_of_run(folder, folder / f"{count}-warm-up", *sizes[0])  # fills the cache
            few, many = (
                cost_of_run(folder, folder / f"{count}{i}", *s) for i, s in enumerate(sizes)
            )
            for what, index, must in (("time", 0, 10), ("memory", 1, 1.25)):
                ratio = np.array([many[index] / few[index]])
                yield Row(
                    f"10× the {count}, {what}", "1×", ratio, must, None, f"{many} against {few}"
                )
        for kind, write in LARGE.items():
            with tempfile.TemporaryDirectory() as data:
                cost = cost_of_run(Path(data), folder / kind, ONE_ARM, ONE_SEED, *write(Path(data)))
            share = np.array([cost.gigabytes / 2])
            yield Row(f"memory, 1 GB of {kind}", "2 GB", share, 1, None, str(cost))
