"""Rewrites the published layouts of a row, such as Alpaca's and ShareGPT's, as one: that of OpenAI's chats."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from onward import UsageError

_CONTENT = ("text", "prompt", "completion", "messages", "instruction", "input", "output")
COLUMNS = (*_CONTENT, "system", "tools", "kto_tag", "label")  # what a user may give another column for
_ALIASES = {
    "conversations": "messages",
    "conversation": "messages",
    "context": "input",
    "response": "output",
    "system_prompt": "system",
    "functions": "tools",
}
KNOWN = (*COLUMNS, *_ALIASES, "history", "chosen", "rejected", "chat_template_kwargs")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_SPEAKERS |= {"observation": "tool", "function": "tool", "function_response": "tool", "ipython": "tool"}
_ANSWERS = {"messages", "completion", "output", "text"}  # beside which a pair is only more data on the row
_LEARN_FLAGS = ("loss", "train", "training")

Columns = Mapping[str, str | None]  # the data's own name for a key, or None for a key to ignore


class BadRowError(Exception):
    """Says what is wrong with one row."""


def require_columns(columns: Columns) -> None:
    if unknown := [key for key in columns if key not in COLUMNS]:
        raise UsageError(
            f"columns has the key {unknown[0]!r}, but its keys are among {', '.join(COLUMNS)}, and its values are the "
            "data's own names, as in {instruction: question, output: answer}"
        )


def known_names(columns: Columns) -> set[str]:
    return {*KNOWN, *(name for name in columns.values() if name is not None)}


def in_one_layout(value: dict[str, Any], columns: Columns, answered: bool) -> dict[str, Any]:
    """Gives a row with text, or prompt and completion, or messages, if it has anything that stands for those."""
    found = {key: item for key, item in value.items() if item is not None}  # a table's unused columns are null
    given = {_ALIASES[key]: item for key, item in found.items() if key in _ALIASES and key not in columns.values()}
    if "completion" in found or not isinstance(_from_json(given.get("messages")), list):
        given.pop("messages", None)  # a column of that name may be something else, such as an id
    given = {key: item for key, item in (given | found).items() if columns.get(key, key) is not None}
    named = {key: found[column] for key, column in columns.items() if column in found}
    if named.keys() & _CONTENT:
        # The named columns choose the layout, and only its other keys keep their meaning.
        kin = (("prompt", "completion"), ("instruction", "input", "output"))
        kept = {key for keys in kin if named.keys() & keys for key in keys} - columns.keys()
        given = {key: item for key, item in given.items() if key not in _CONTENT or key in kept}
    elif answered and {"chosen", "rejected"} <= found.keys() and not found.keys() & _ANSWERS:
        raise UsageError(
            'the rows are preference pairs, with "chosen" and "rejected", and finetune learns single answers. Train on '
            'pairs as under "DPO" in docs/transformers.md; or learn the chosen ones by naming that column in columns'
        )
    given |= named
    if "messages" in given:
        given["messages"] = _from_json(given["messages"])
    elif "instruction" in given and "completion" not in given and ("output" in given or "text" not in given):
        given["messages"] = _alpaca_chat(given, answered)
    if "tools" in given and ("messages" in given or isinstance(given.get("prompt"), list)):
        given["tools"] = _tools(given["tools"], bare="messages" not in found or "tools" not in found)
    return given


def _from_json(value: Any) -> Any:
    with suppress(json.JSONDecodeError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _alpaca_chat(given: dict[str, Any], answered: bool) -> list[dict[str, Any]]:
    """Makes a chat in which the instruction and its input are the user's message. `history` holds earlier pairs."""
    if answered and "output" not in given:
        raise BadRowError("it has an instruction, but no output")
    for key in ("instruction", "input", "output"):
        if not isinstance(given.get(key, ""), str):
            raise BadRowError(f"the {key} must be a string, in quotes")
    history = _from_json(given.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRowError("the history must be a list of pairs, each of an instruction and its output")
    asked = "\n\n".join(text for text in (given["instruction"], given.get("input", "")) if text.strip())
    texts = [*(text for pair in history for text in pair), asked, *([given["output"]] if answered else [])]
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def _tools(given: Any, *, bare: bool) -> Any:
    """Parses JSON text. Outside OpenAI's layout a function is `bare`: it lacks the wrapper that templates look for."""
    tools = _from_json(given) if given else None
    if not tools:
        return None if isinstance(given, str) else given
    tools = [_from_json(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRowError("the tools must be a list of objects, or that as JSON text")
    return [{"type": "function", "function": tool} if bare and "name" in tool else tool for tool in tools]


def as_message(given: dict[str, Any]) -> dict[str, Any]:
    """Gives a message with a role, a content that is no list, and any tool calls in the form that templates read."""
    message = {key: item for key, item in given.items() if item is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    role = str(message.get("role")).strip().lower()
    if role == "function_call":
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    message["role"] = _SPEAKERS.get(role, role)
    if isinstance(message.get("content"), list):
        message |= _joined(message["content"])
    # A template may take an empty list for a call.
    if calls := _from_json(message.pop("tool_calls", None) or message.pop("function_call", None)):
        message["tool_calls"] = [_call(_from_json(call)) for call in (calls if isinstance(calls, list) else [calls])]
        message.setdefault("content", "")
    if any(message.get(flag) is False for flag in _LEARN_FLAGS):
        message["weight"] = 0
    return message


def _joined(parts: list[Any]) -> dict[str, str]:
    joined = {"content": ""}
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text", "thinking"):
            raise BadRowError(f"the content has a part of the type {kind!r}, and only text can be learned")
        text = part.get(kind, part.get("text", part.get("content"))) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise BadRowError("a part of the content has no text")
        key = "reasoning_content" if kind == "thinking" else "content"
        joined[key] = joined.get(key, "") + text
    return joined


def _call(call: Any) -> dict[str, Any]:
    """Gives a tool call with its arguments as an object. OpenAI's files have them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError("a tool call needs a function with a name")
    if not isinstance(arguments := _from_json(function.get("arguments") or {}), dict):
        raise BadRowError("the arguments of a tool call must be a JSON object")
    function = function | {"arguments": arguments}
    return {"type": "function", **call, **({} if "function" in call else function), "function": function}
