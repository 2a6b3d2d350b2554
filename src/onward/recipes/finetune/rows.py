"""Reads a file of texts, prompts with completions, or chats."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward import OnwardWarning, UsageError
from onward.recipes.checks import problems_in
from onward.recipes.reading import read_text

Message = dict[str, Any]

KEY_BYTES = 8
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OBJECT = r'\{\s*"[^"\n]*"\s*:'


class BadRowError(Exception):
    """Says what is wrong with one row."""


@dataclass(slots=True)
class Row:
    """A text to learn whole, a prompt with its completion, or a chat.

    Attributes:
        line: Its line in the file, or its place in a JSON list; 0 for a whole file of plain text.
        context: How many of the messages are only given, also if they are the assistant's.
        template_args: The row's own arguments for the chat template.
    """

    line: int
    text: str | None = None
    prompt: str | None = None
    completion: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: Any = None
    context: int = 0
    template_args: dict[str, Any] = field(default_factory=dict)

    def answers(self) -> list[int]:
        """Lists the places of the messages that are learned."""
        return [
            number
            for number, message in enumerate(self.messages)
            if message["role"] == "assistant" and number >= self.context and message.get("weight", 1)
        ]

    def key(self) -> bytes:
        """Hashes what the row says, without what may differ between copies, such as ids and outer spaces."""
        chat = [
            [message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]]
            for message in self.messages
        ]
        content = json.dumps(chat, sort_keys=True) if chat else self.text or f"{self.prompt}{self.completion}"
        return hashlib.blake2b(content.strip().encode(), digest_size=KEY_BYTES).digest()


class Problems:
    """Gathers the bad rows of a file, so that the user can mend all of them in one go."""

    def __init__(self, source: Path) -> None:
        self.source, self.unit = source, "line"
        self._found: dict[int, str] = {}

    def add(self, line: int, reason: object) -> None:
        self._found[line] = str(reason)

    def raise_if_any(self) -> None:
        """Neighbours with the same fault are listed as one range."""
        ranges: list[tuple[int, int, str]] = []
        for line, reason in sorted(self._found.items()):
            follows = ranges and ranges[-1][1:] == (line - 1, reason)
            ranges.append((ranges.pop()[0] if follows else line, line, reason))
        listed = [
            f"{self.unit} {first}: {reason}" if first == last else f"{self.unit}s {first}-{last}: {reason}"
            for first, last, reason in ranges
        ]
        if listed:
            raise problems_in(self.source, listed, len(self._found))


def read_rows(problems: Problems, *, answered: bool = True) -> list[Row]:
    """The sound rows of `problems.source`. Unless `answered`, they are prompts, one on each line of plain text."""
    path = problems.source
    if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise UsageError(f"{path} is a table; save it as JSONL, as pandas does with orient='records', lines=True")
    content = read_text(path)
    if not content.strip():
        raise UsageError(f"{path} is empty")
    if path.suffix.lower() not in _JSON_SUFFIXES and not re.match(rf"\s*(\[\s*)?{_OBJECT}", content):
        if answered:
            return [Row(0, text=content)]
        return [Row(number, text=line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    rows, rejected = [], 0
    for line, value in _values(content, problems):
        if answered and _is_rejected(value):
            rejected += 1
            continue
        try:
            rows.append(_row(line, value, answered))
        except BadRowError as error:
            problems.add(line, error)
    if rejected:
        message = f"{rejected} of the rows of {path} have the label false, which marks a bad answer, and are left out"
        warnings.warn(message, OnwardWarning, stacklevel=2)
    return rows


def _is_rejected(value: Any) -> bool:
    """Tells whether a row marks its answer as bad, as in KTO's data. A text's label is only its class."""
    has_answer = isinstance(value, dict) and (value.get("completion") or value.get("messages"))
    return bool(has_answer) and value.get("label") is False


def _values(content: str, problems: Problems) -> Iterator[tuple[int, Any]]:
    if re.match(r"\s*\[", content):
        try:
            items = json.loads(content)
        except json.JSONDecodeError as error:
            if problems.source.suffix.lower() == ".json":
                raise UsageError(f"{problems.source}, line {error.lineno}: it is not JSON ({error.msg})") from None
        else:
            problems.unit = "item"
            yield from enumerate(items, 1)
            return
    for number, line in enumerate(content.split("\n"), 1):  # splitlines would also cut within a JSON string
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            problems.add(number, f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})")


def _row(line: int, value: Any, answered: bool) -> Row:
    if not isinstance(value, dict):
        raise BadRowError('it must be an object, such as {"text": "..."}')
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise BadRowError("it holds half of a surrogate pair, as a cut emoji leaves; remove that \\u escape")
    given = {key: item for key, item in value.items() if item is not None}  # a table's unused columns are null
    if "messages" in given:
        return _chat(line, _messages(given, "messages"), [], given, answered)
    if isinstance(given.get("prompt"), list):
        completion = _messages(given, "completion") if answered else []
        return _chat(line, completion, _messages(given, "prompt"), given, answered)
    if "completion" in given or ("prompt" in given and "text" not in given):
        if given.get("system"):
            raise BadRowError("it has a system text, which only a chat has a place for; put it into the prompt")
        prompt = _text(given, "prompt", may_be_empty=True)
        return Row(line, prompt=prompt, completion=_text(given, "completion") if answered else "")
    if "text" in given:
        return Row(line, text=_text(given, "text"))
    raise BadRowError(f"it needs text, or prompt and completion, or messages, but has {', '.join(given) or 'no value'}")


def _text(given: dict[str, Any], key: str, *, may_be_empty: bool = False) -> str:
    if key not in given:
        raise BadRowError(f"it has no {key}")
    if not isinstance(text := given[key], str):
        raise BadRowError(f"the {key} must be a string, in quotes")
    if not (may_be_empty or text.strip()):
        raise BadRowError(f"the {key} is empty")
    return text


def _messages(given: dict[str, Any], key: str) -> list[Message]:
    messages = given.get(key)
    if not messages or not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise BadRowError(f"the {key} must be a list of objects with a role and a content")
    checked = []
    for number, each in enumerate(messages, 1):
        message = {name: item for name, item in each.items() if item is not None}
        message["role"] = str(each.get("role")).strip().lower()
        if message["role"] not in _ROLES:
            raise BadRowError(f"message {number} has the role {each.get('role')!r}; write one of {', '.join(_ROLES)}")
        try:
            if message.get("weight", 1) not in (0, 1):
                raise BadRowError("the weight must be 0 or 1")
            if calls := message.pop("tool_calls", None):  # a template may take an empty list for a call
                message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
                message.setdefault("content", "")
            _text(message, "content", may_be_empty=message["role"] != "assistant" or "tool_calls" in message)
        except BadRowError as error:
            raise BadRowError(f"in message {number}, {error}") from None
        checked.append(message)
    return checked


def _call(call: Any) -> dict[str, Any]:
    """Gives a tool call in the form that most templates read. OpenAI's files have the arguments as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    with suppress(json.JSONDecodeError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BadRowError("the arguments of a tool call must be a JSON object")
    function = function | {"arguments": arguments}
    return {"type": "function", **call, **({} if "function" in call else function), "function": function}


def _chat(line: int, messages: list[Message], context: list[Message], given: dict[str, Any], answered: bool) -> Row:
    if given.get("system"):
        system, first = (
            {"role": "system", "content": _text(given, "system", may_be_empty=True)},
            [*context, *messages][0],
        )
        if first["role"] != "system":
            context = [system, *context]
        elif first["content"] != system["content"]:
            raise BadRowError("it has a system text beside another in its messages; keep one")
    whole = context + messages
    if whole[0]["role"] == "assistant":
        raise BadRowError("the first message is the assistant's, which then answers nothing")
    while not answered and whole[-1]["role"] == "assistant":  # so that training data can be predicted
        whole.pop()
    if not isinstance(arguments := given.get("chat_template_kwargs", {}), dict):
        raise BadRowError("the chat_template_kwargs must be an object")
    row = Row(line, messages=whole, tools=given.get("tools"), context=len(context), template_args=arguments)
    if answered and not row.answers():
        weighted = any(message["role"] == "assistant" for message in messages)
        what = "every answer has the weight 0" if weighted else "no message is the assistant's"
        raise BadRowError(f"{what}, so there is nothing to learn")
    return row
