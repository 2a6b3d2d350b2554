"""Checks the rows of a set: texts, prompts with completions, or chats."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onward.recipes.finetune.files import Problems, read_values
from onward.recipes.finetune.labels import Labels
from onward.recipes.finetune.layouts import BadRowError, as_message, in_one_layout, known_names

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(slots=True)
class Row:
    """A text to learn whole, a prompt with its completion, or a chat.

    Attributes:
        line: Its place, which `Problems` can name. In the first file that is its line, or 0 for a whole plain text.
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

    def key(self) -> int:
        """Hashes what the row says, without what may differ between copies, such as ids and outer spaces."""
        chat = [
            [message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]]
            for message in self.messages
        ]
        content = json.dumps(chat, sort_keys=True) if chat else self.text or f"{self.prompt}{self.completion}"
        return int.from_bytes(hashlib.blake2b(content.strip().encode(), digest_size=8).digest())


def read_rows(problems: Problems, *, answered: bool = True, counts: Counter[str] | None = None) -> Iterator[Row]:
    """Yields the sound rows of `problems.source`. Unless `answered`, they are prompts, one on each line of a text."""
    columns, counts = problems.source.columns, Counter() if counts is None else counts
    labels = Labels(problems.source)
    for line, value in read_values(problems, known_names(columns), by_line=not answered):
        try:
            if not isinstance(value, dict):
                raise BadRowError('it must be an object, such as {"text": "..."}')
            given = in_one_layout(value, columns, answered)
            if answered and labels.rejects(given):
                counts["rejected"] += 1
                continue
            row = _row(line, given, answered)
            _require_unicode(row)
        except BadRowError as error:
            problems.add(line, error)
        else:
            counts["chats"] += bool(row.messages)
            yield row


def _require_unicode(row: Row) -> None:
    try:
        json.dumps([row.text, row.prompt, row.completion, row.messages, row.tools], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("it holds half of a surrogate pair, as a cut emoji leaves; remove that \\u escape") from None
    except TypeError as error:
        raise BadRowError(f"it holds what is neither text nor a number ({error})") from None


def _row(line: int, given: dict[str, Any], answered: bool) -> Row:
    if "messages" in given:
        return _chat(line, _messages(given, "messages"), [], given, answered)
    if isinstance(given.get("prompt"), list):
        if isinstance(given.get("completion"), str):
            given["completion"] = [{"role": "assistant", "content": given["completion"]}]
        completion = _messages(given, "completion") if answered else []
        return _chat(line, completion, _messages(given, "prompt"), given, answered)
    if "completion" in given or ("prompt" in given and "text" not in given):
        if given.get("system"):
            raise BadRowError("it has a system text, which only a chat has a place for; put it into the prompt")
        prompt = _text(given, "prompt", may_be_empty=True)
        if answered and "completion" not in given and given.keys() - {"prompt"}:
            raise BadRowError("it has no completion; if that has another name, map it by columns")
        return Row(line, prompt=prompt, completion=_text(given, "completion") if answered else "")
    if "text" in given:
        return Row(line, text=_text(given, "text"))
    raise BadRowError(
        "it needs text, or prompt and completion, or messages, or instruction and output, but has "
        f"{', '.join(given) or 'no value'}; map them by columns, as in {{instruction: question, output: answer}}"
    )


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
    if not messages or not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise BadRowError(f"the {key} must be a list of objects with a role and a content")
    checked = []
    for number, item in enumerate(messages, 1):
        try:
            message = as_message(item)
            if message["role"] not in _ROLES:
                raise BadRowError(f"the role is {item.get('role', item.get('from'))!r}, not one of {', '.join(_ROLES)}")
            if message.get("weight", 1) not in (0, 1):
                raise BadRowError("the weight must be 0 or 1")
            _text(message, "content", may_be_empty=message["role"] != "assistant" or "tool_calls" in message)
        except BadRowError as error:
            raise BadRowError(f"in message {number}, {error}") from None
        checked.append(message)
    return checked


def _chat(line: int, messages: list[Message], context: list[Message], given: dict[str, Any], answered: bool) -> Row:
    if given.get("system"):
        system = {"role": "system", "content": _text(given, "system", may_be_empty=True)}
        first = (context or messages)[0]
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
