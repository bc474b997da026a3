"""A tokenizer's chat template: a conversation's tokens, and which of them the assistant wrote.

A template is code from a stranger, so it runs in Jinja's sandbox.
"""

import datetime
import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.meta
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gfjax.errors import GfjaxError, located
from gfjax.files import fingerprint, read_text
from gfjax.models.pretrained import AnyCheckpoint, Files

ASSISTANT = "assistant"
Message = Mapping[str, Any]
Span = tuple[int, int]  # of characters
_SETTINGS, _OLD_SETTINGS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_STAND_IN = "gfjax0stand0in"  # for a reply. No filter of a template changes it.


class Conversation(NamedTuple):
    tokens: np.ndarray
    is_assistant: np.ndarray  # for each token

    def cut(self, length: int) -> "Conversation":
        return Conversation(self.tokens[:length], self.is_assistant[:length])

    @property
    def is_scored(self) -> np.ndarray:
        """For each token, whether it predicts one of the assistant's."""
        return np.append(self.is_assistant[1:], False)

    def padded(self, length: int) -> "Conversation":
        """With its own tokens again, unscored: a scale that spans tokens then meets real ones."""
        spare = length - len(self.tokens)
        return Conversation(np.resize(self.tokens, length), np.pad(self.is_assistant, (0, spare)))


class ChatTemplate:
    def __init__(self, checkpoint: AnyCheckpoint) -> None:
        self._checkpoint, files = checkpoint, checkpoint.files
        with located(checkpoint.name):
            settings = files.json(_SETTINGS) if files.has(_SETTINGS) else {}
            sources = _sources(files, settings)
            self._tokens = _special_tokens(files, settings)
            self._templates, names = _compiled(sources)
        self._is_marked = {name: bool(_TAG.search(source)) for name, source in sources.items()}
        stated = os.environ.get("SOURCE_DATE_EPOCH")
        self._now = datetime.datetime.now()
        if stated:
            self._now = datetime.datetime.fromtimestamp(int(stated), datetime.UTC)
        elif "strftime_now" in names:
            warnings.warn(
                f"{checkpoint.name}: its chat template writes the date, so tomorrow's tokens and "
                "run ids differ from today's. To fix the date, set SOURCE_DATE_EPOCH",
                stacklevel=1,
            )
        for name in sorted(names & {"bos_token", "eos_token"} - self._tokens.keys()):
            warnings.warn(
                f"{checkpoint.name}: its chat template uses {name}, which {_SETTINGS} does not "
                "name, so that is left out. Add it there",
                stacklevel=1,
            )
        day = str(self._now.date()) if "strftime_now" in names else None
        self.identity = fingerprint([sources, self._tokens, day])

    def apply(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Conversation:
        """`variables` are the template's others, such as `tools`."""
        has_tools = variables.get("tools") is not None and "tool_use" in self._templates
        name = "tool_use" if has_tools else "default"

        def render(messages: Sequence[Message], *, prompts: bool = False) -> str:
            return self._render(name, messages, {**variables, "add_generation_prompt": prompts})[0]

        text, marked = self._render(name, messages, {**variables, "add_generation_prompt": False})
        if half := re.search(r"[\ud800-\udfff]", text):
            raise GfjaxError(f"it holds {half[0]!r}, half of a surrogate pair; mend or remove it")
        tokens, starts, ends = self._checkpoint.tokens_with_places(text)
        is_assistant = np.zeros(len(tokens), bool)
        spans = marked if self._is_marked[name] else self._replies(messages, text, render)
        for start, end in spans:
            is_assistant |= (ends > start) & (starts < end)
        return Conversation(tokens, is_assistant)

    def _replies(
        self, messages: Sequence[Message], text: str, render: Callable[..., str]
    ) -> Iterator[Span]:
        """What each of the assistant's turns adds to the prompt for it."""
        for number, message in enumerate(messages):
            if message["role"] != ASSISTANT:
                continue
            earlier, later = messages[:number], messages[number + 1 :]
            if earlier:
                prompt, answered = render(earlier, prompts=True), render([*earlier, message])
                if text.startswith(answered) and answered.startswith(prompt):
                    yield len(prompt), len(answered)
                    continue
            # Some templates write the last turn in another way than those before it.
            stand_in = {"role": ASSISTANT, "content": _STAND_IN}
            before, found, after = render([*earlier, stand_in, *later]).partition(_STAND_IN)
            if not (found and text.startswith(before) and text[len(before) :].endswith(after)):
                raise GfjaxError(
                    f"the model's chat template does not show where message {number + 1} begins "
                    "and ends; in a copy of the model, put {% generation %} and "
                    "{% endgeneration %} around the assistant's part of the template"
                )
            closing = render([*earlier, stand_in]).partition(_STAND_IN)[2]
            yield len(before), len(text) - len(after) + self._in_common(after, closing)

    def _in_common(self, text: str, other: str) -> int:
        """The characters of the whole tokens that both begin with."""
        tokens, _, ends = self._checkpoint.tokens_with_places(text)
        pairs = zip(tokens, self._checkpoint.tokenize(other), strict=False)
        count = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return ends[count - 1] if count else 0

    def _render(
        self, name: str, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[str, list[Span]]:
        """The text, and its `{% generation %}` blocks."""
        parts: list[str] = []
        marked: list[Span] = []

        def mark(caller: Callable[[], str]) -> str:
            start, block = sum(map(len, parts)), caller()
            marked.append((start, start + len(block)))
            return block

        given = {"tools": None, "documents": None, **self._tokens, **variables}
        given |= {"messages": messages, "_generation": mark, "strftime_now": self._now.strftime}
        try:
            for part in self._templates[name].generate(given):
                parts.append(part)  # one at a time, since `mark` counts them
        except Exception as error:  # a template may fail in any way that Python can
            cause = error if isinstance(error, GfjaxError) else f"{type(error).__name__}: {error}"
            raise GfjaxError(
                f"the model's chat template fails on this conversation ({cause}); mend or remove it"
            ) from None
        return "".join(parts), marked


def _sources(files: Files, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files of their own take the place of those in the settings."""
    paths = {name: files.get(file) for name, file in _TEMPLATE_FILES.items() if files.has(file)}
    own = {name: read_text(path) for name, path in paths.items()}
    stated = own or settings.get("chat_template")
    if isinstance(stated, list):
        stated = {x.get("name"): x.get("template") for x in stated if isinstance(x, dict)}
    named: dict[Any, Any] = stated if isinstance(stated, dict) else {"default": stated}
    sources = {name: named[name] for name in _TEMPLATE_FILES if isinstance(named.get(name), str)}
    if not sources.get("default"):
        raise GfjaxError(
            "conversations need a chat template, and it has none in chat_template.jinja or "
            f"{_SETTINGS}; choose a chat model, or give plain text"
        )
    return sources


def _special_tokens(files: Files, settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`. transformers reads the older file only beside older settings."""
    if "added_tokens_decoder" not in settings and files.has(_OLD_SETTINGS):
        settings = {**settings, **files.json(_OLD_SETTINGS)}
    extra = settings.get("extra_special_tokens")
    named = {**settings, **extra} if isinstance(extra, dict) else settings
    texts: dict[str, Any] = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()
    }
    return {key: x for key, x in texts.items() if key.endswith("_token") and isinstance(x, str)}


def _compiled(sources: Mapping[str, str]) -> tuple[dict[str, jinja2.Template], set[str]]:
    """With the names of the variables that they use."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _as_json
    jinja.globals["raise_exception"] = _refuse

    def as_call(tag: re.Match[str]) -> str:
        return tag[1] + ("endcall" if tag[2] else "call _generation()") + tag[3]

    try:
        trees = {name: jinja.parse(_TAG.sub(as_call, text)) for name, text in sources.items()}
        names = set[str]().union(*map(jinja2.meta.find_undeclared_variables, trees.values()))
        return {name: jinja.from_string(tree) for name, tree in trees.items()}, names
    except (jinja2.TemplateError, RecursionError) as error:
        raise GfjaxError(f"its chat template is damaged ({error}); fetch it again") from None


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: object) -> NoReturn:
    raise GfjaxError(repr(message))
