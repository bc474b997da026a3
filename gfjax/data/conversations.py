"""Records that hold conversations, as a stream of tokens under a model's chat template."""

import json
import reprlib
import warnings
from collections.abc import Iterator
from typing import Any

from gfjax.data.documents import records_of
from gfjax.data.kinds import JSON_LINES, PARQUET, File
from gfjax.display import counted
from gfjax.errors import GfjaxError, located
from gfjax.models.chat import ASSISTANT, ChatTemplate, Conversation, Message

_MESSAGES, _VARIABLES = "messages", "chat_template_kwargs"
_LISTS = ("tools", "documents")
_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "function", "ipython")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_FORM = 'write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def conversation_field(files: list[File], field: str | None) -> str | None:
    """The column that holds conversations, if the corpus's first record has one."""
    if not files or files[0].kind not in (JSON_LINES, PARQUET):
        return None
    if files[0].path.is_fifo():  # which can be read only once
        return field if field == _MESSAGES else None
    wanted = ["text", _MESSAGES] if field is None else [field]
    _, record = next(records_of(files[0], wanted), ("", None))
    if not isinstance(record, dict):
        return None
    if field is not None:
        value = record.get(field)
        return field if isinstance(value, list) and value and isinstance(value[0], dict) else None
    if "text" in record and _MESSAGES in record:
        warnings.warn(
            f"{files[0].name} has both `text` and `messages`, and the text is read. For the "
            "conversations, set data.field or `field=` to messages",
            stacklevel=1,
        )
    return _MESSAGES if _MESSAGES in record and "text" not in record else None


def conversations_of(
    files: list[File], field: str, template: ChatTemplate
) -> Iterator[Conversation]:
    for file in files:
        if file.kind not in (JSON_LINES, PARQUET):
            raise GfjaxError(f"{file.name} is {file.kind}, among conversations; name them apart")
        for place, record in records_of(file, [field, *_LISTS, _VARIABLES]):
            with located(f"{file.name}: {place}"):
                conversation = template.apply(_messages(record, field), _variables(record))
            yield conversation


def _messages(record: object, field: str) -> list[Message]:
    if not isinstance(record, dict) or field not in record:
        raise GfjaxError(f"it has no field {field!r}, as the first record has; mend or remove it")
    if not isinstance(given := record[field], list) or not given:
        raise GfjaxError(f"{field!r} is {reprlib.repr(given)}, not a list of messages; {_FORM}")
    messages = []
    for number, message in enumerate(given, 1):
        with located(f"message {number}"):
            messages.append(_message(message))
    return messages


def _message(given: object) -> Message:
    """Without its nulls, and with its reasoning under each name that templates look for."""
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str):
        raise GfjaxError(f"{reprlib.repr(given)} has no `role`; {_FORM}")
    if role not in _ROLES:  # most templates would write any word, and a reply would go unscored
        raise GfjaxError(f"its role is {role!r}; write one of {', '.join(_ROLES)}")
    message = {key: value for key, value in given.items() if value is not None}
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    content = message.get("content", "" if "tool_calls" in message or reasoning else None)
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise GfjaxError(f"its `content` is {reprlib.repr(content)}, not text; mend or remove it")
    return message


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    """The template's others. Tables often hold them as JSON text, since their keys vary."""
    found = {}
    for key in (*_LISTS, _VARIABLES):
        value = record.get(key)
        try:
            found[key] = json.loads(value or "null") if isinstance(value, str) else value
        except (ValueError, RecursionError):
            found[key] = value
        if not isinstance(found[key], (list if key in _LISTS else dict) | None):
            kind = "a list" if key in _LISTS else "a mapping"
            raise GfjaxError(f"{key!r} is {reprlib.repr(value)}, not {kind}; mend or remove it")
    others = found.pop(_VARIABLES) or {}
    return {key: value for key, value in (*found.items(), *others.items()) if value is not None}


def check_lengths(name: str, kept: int, cut: int, left_out: int, longest: int, key: str) -> None:
    """Says what the context has cost. `key` is how the user sets that."""
    longer = f"The longest has {longest:,} tokens; raise {key} to take more of them"
    if not kept:
        fix = longer if cut else f"Give the replies the role {ASSISTANT!r}"
        raise GfjaxError(f"{name} has no token of the assistant's within the context. {fix}")
    if cut:
        total = counted(kept + left_out, "conversation")
        warnings.warn(f"{name}: the context cuts {cut:,} of {total} short. {longer}", stacklevel=1)
    if left_out:
        warnings.warn(
            f"{name}: left out {counted(left_out, 'conversation')} with no token of the "
            "assistant's within the context",
            stacklevel=1,
        )


def refuse_bos(choice: bool | None, key: str) -> None:
    if choice is not None:
        raise GfjaxError(f"a chat template adds the BOS token itself, if any; leave {key} out")
