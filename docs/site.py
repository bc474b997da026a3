"""MkDocs hooks. They add the README, the changelog, the tour, the studies and the docstrings."""

import functools
import inspect
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

import gfjax

ROOT = Path(__file__).parents[1]
TOUR = ROOT / "docs/tour.ipynb"
MODULES = ("ops", "nn", "optim", "analysis", "testing", "models", "runner")


def _address(path: str) -> str:
    """On the site, of a path in the repository."""
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files: Any, config: Any) -> None:
    patterns = ("README.md", "CHANGELOG.md", "LICENSE", "experiments/*/*.*", "configs/recipes/*")
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        address = _address(path.relative_to(ROOT).as_posix())
        files.append(File.generated(config, address, abs_src_path=str(path)))
    files.append(File.generated(config, "tour.md", abs_src_path=str(TOUR)))


def on_page_read_source(page: Any, config: Any) -> str | None:
    """The tour's page is its notebook's cells."""
    if page.file.src_uri != "tour.md":
        return None
    parts = []
    for cell in json.loads(TOUR.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        parts.append(f"```python\n{text}\n```" if cell["cell_type"] == "code" else text)
    return "\n\n".join([*parts, "[Download this notebook](tour.ipynb)."])


def on_page_markdown(markdown: str, page: Any, config: Any, files: Any) -> str:
    """Links are written for the repository, and moved here to suit the site."""
    source = Path(page.file.abs_src_path).relative_to(ROOT).parent.as_posix()

    def moved(match: re.Match[str]) -> str:
        target = _address(posixpath.normpath(f"{source}/{match[1]}"))
        return f"]({posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or '.')}"

    markdown = markdown.replace("(docs/tour.ipynb)", "(docs/tour.md)")
    markdown = re.sub(r"\]\((?!https?:)([^)#]+)", moved, markdown)
    return markdown + _docstrings() if page.file.src_uri == "api.md" else markdown


def _docstrings() -> str:
    text = ""
    for prefix, module in {"gf": gfjax, **{f"gf.{m}": getattr(gfjax, m) for m in MODULES}}.items():
        text += f"\n## {prefix}\n"
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                entry = f"{name}{_signature(value)}\n\n{inspect.getdoc(value)}"
                text += f"\n### {prefix}.{name}\n\n```text\n{entry}\n```\n"
    return text


def _signature(value: Any) -> str:
    """Without annotations, which would bury it."""
    if isinstance(value, type) and not issubclass(value, tuple):
        if "__init__" not in vars(value):  # it has its base class's arguments
            return ""
        value = functools.partial(vars(value)["__init__"], None)
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<[^<>]*(<[^<>]*>[^<>]*)*>", "...", str(bare))
