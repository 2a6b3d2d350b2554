"""Renders chats by a model's template, finds each answer in the text, and checks that nothing of it is lost."""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

from onward.recipes.finetune.rows import BadRowError, Message, Row

T = TypeVar("T")

# For a model that has no chat template of its own.
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Replaces the function by which a template reads the clock. transformers passes only plain data to a template.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code, value in date_codes %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_MARK = "zq7xj"  # is put at a message's end, to find that place in the rendered text
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CURE = "remove that, or give another chat_template or template_args"


class Template:
    """A tokenizer's chat template, with what makes it render alike at every start.

    Attributes:
        date: The day that the template takes for today.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[int], arguments: Mapping[str, Any], *, begins: bool) -> None:
        """`stops` end the model's generation. With `begins`, its texts begin with a token of their own."""
        self.date = datetime.date.today()
        self._tokenizer, self._arguments = tokenizer, arguments
        self._model_stops = [tokenizer.eos_token_id, *stops]
        self._plain = "{{ bos_token }}" * begins + _PLAIN_CHAT

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    def ensure(self) -> None:
        """Gives the tokenizer a plain template if it has none."""
        self._tokenizer.chat_template = self._tokenizer.chat_template or self._plain

    def stop_tokens(self) -> list[int]:
        """Lists the model's own stop tokens, and the special token with which the template ends an answer."""
        stops = list(dict.fromkeys(self._model_stops))
        if not self._tokenizer.chat_template:
            return stops
        tokens = self._tokenizer.encode(self._ending, add_special_tokens=False)
        special = [token for token in tokens if token in self._tokenizer.added_tokens_decoder]
        if not special or not set(tokens).isdisjoint(stops):
            return stops
        return [*stops, special[0] if self._always_opens_a_turn() else special[-1]]

    def _always_opens_a_turn(self) -> bool:
        row = Row(0, messages=[{"role": "user", "content": "a"}])
        with suppress(BadRowError):
            return self._render(row, row.messages) == self._render(row, row.messages, to_answer=True)
        return False

    def prompt(self, row: Row) -> str:
        """Renders a chat that is to be answered."""

        def checked(form: Row) -> str:
            text = self._render(form, form.messages, to_answer=True)
            self._check_given(form, range(len(form.messages)), text)
            return text

        return _in_first_form(row, checked)

    def conversations(self, row: Row) -> list[list[str]]:
        """Renders a chat as lists of text that is given and text that is learned, in turn.

        Each answer follows just the text that the model would be prompted with. Some templates rewrite earlier
        turns, as by dropping their reasoning, and the next answer then begins a new list.
        """
        return _in_first_form(row, self._conversations)

    def _conversations(self, row: Row) -> list[list[str]]:
        found: list[list[str]] = [[]]
        checked = 0
        for number in row.answers():
            asked, answer = self._exchange(row, number)
            self._check_given(row, range(checked, number), asked)
            _check_answer(row.messages[number], number, answer)
            checked, before = number + 1, "".join(found[-1])
            if not asked.startswith(before):
                found.append([])
                before = ""
            found[-1] += [asked[len(before) :], self._stopped(row, number, answer)]
        return found

    def _exchange(self, row: Row, number: int) -> tuple[str, str]:
        """Gives the text that prompts an answer, and the answer's own."""
        prompt = self._render(row, row.messages[:number], to_answer=True)
        whole = self._render(row, row.messages[: number + 1])
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The two may differ anywhere, as where the system's text moves to the last turn. Only their ends are compared.
        marked = _marked(row.messages[: number + 1], number - 1)
        _, mark, opening = self._render(row, marked[:-1], to_answer=True).rpartition(_MARK)
        _, also, rest = self._render(row, marked).rpartition(_MARK)
        if not (mark and also and prompt.endswith(opening) and whole.endswith(rest)):
            raise BadRowError(f"the chat template leaves out or rewrites message {number}; {_CURE}")
        shared = os.path.commonprefix([opening, rest])  # noqa: RUF071 (these are no paths)
        if shared != opening:
            shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)  # two different tags may begin alike
        return prompt.removesuffix(opening) + shared, rest[len(shared) :]

    def _stopped(self, row: Row, number: int, answer: str) -> str:
        """Ends an answer in a stop token: its own, the one that opens the next turn, or else the end of text."""
        answer = answer.rstrip().removesuffix(self._trailer)
        if answer.endswith(self._stop_texts):
            return answer
        chat = row.messages[: number + 1]
        reply = {"role": "tool" if chat[-1].get("tool_calls") else "user", "content": _MARK}
        with suppress(BadRowError):
            between = self._render(row, [*chat, reply]).rpartition(_MARK)[0]
            if opened := [
                stop for stop in self._stop_texts if re.search(rf"{re.escape(stop)}\s*(<\w+>\s*)?\Z", between)
            ]:
                return answer + opened[0]
        return answer + self._stop_texts[0]

    @cached_property
    def _ending(self) -> str:
        """What the template writes after the last answer's content."""

        def ending(row: Row) -> str:
            _, mark, text = self._render(row, row.messages).rpartition(_MARK)
            if not mark:
                raise BadRowError
            return text.rstrip()

        with suppress(BadRowError):
            chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
            return _in_first_form(Row(0, messages=chat), ending)
        return ""

    @cached_property
    def _stop_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self._tokenizer.decode([token]) for token in self.stop_tokens())))

    @cached_property
    def _trailer(self) -> str:
        """What follows the last stop token, as in a template that always opens another turn."""
        ends = [self._ending.rindex(stop) + len(stop) for stop in self._stop_texts if stop in self._ending]
        return self._ending[max(ends) :] if ends else ""

    def _check_given(self, row: Row, numbers: range, text: str) -> None:
        """Refuses a chat with a message that the model would never see. A template may edit one, though."""
        for number in numbers:
            message = row.messages[number]
            if message["role"] == "assistant" or _holds(text, _content(message)):
                continue
            if _MARK not in self._render(row, _marked(row.messages[: numbers.stop], number), to_answer=True):
                raise BadRowError(
                    f"the chat template leaves out message {number + 1}, the {message['role']}'s; {_CURE}"
                )

    def _render(self, row: Row, messages: list[Message], *, to_answer: bool = False) -> str:
        self.ensure()
        arguments = {**self._arguments, **row.template_args}
        try:
            if self.is_dated:
                source = self._tokenizer.get_chat_template(tools=row.tools)
                arguments |= {"chat_template": _FIXED_DATE + source, "date_codes": _date_codes(self.date)}
            return str(
                self._tokenizer.apply_chat_template(
                    messages, row.tools, add_generation_prompt=to_answer, tokenize=False, **arguments
                )
            )
        except Exception as error:  # a template is a program of the model's, and may raise anything
            raise BadRowError(f"the model's chat template refuses it: {error}") from None


@cache
def _date_codes(date: datetime.date) -> list[tuple[str, str]]:
    """Pairs the codes of `strftime` with their values, also those for numbers without padding."""
    values = {letter: date.strftime(f"%{letter}") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"}
    unpadded = [(f"%-{letter}", value.lstrip("0 ") or "0") for letter, value in values.items()]
    return [*((f"%{letter}", value) for letter, value in values.items()), *unpadded]


def _in_first_form(row: Row, render: Callable[[Row], T]) -> T:
    """Renders the first form of a chat that passes the checks, or raises the fault of the usual form."""
    faults = []
    for form in _forms(row, [_with_parts, _with_arguments_as_text]):
        try:
            return render(form)
        except BadRowError as error:
            faults.append(error)
    raise faults[0]


def _forms(row: Row, changes: Sequence[Callable[[Message], Message]]) -> Iterator[Row]:
    """Yields a chat with each combination of the changes, since templates want the same thing in different forms."""
    if not changes:
        yield row
        return
    yield from _forms(row, changes[1:])
    if (messages := [changes[0](message) for message in row.messages]) != row.messages:
        yield from _forms(replace(row, messages=messages), changes[1:])


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _marked(messages: list[Message], number: int) -> list[Message]:
    message = messages[number] | {"content": _content(messages[number]) + _MARK}
    in_parts = isinstance(messages[number]["content"], list)
    return [*messages[:number], _with_parts(message) if in_parts else message, *messages[number + 1 :]]


def _content(message: Message) -> str:
    return str(message["content"] if isinstance(message["content"], str) else message["content"][0]["text"])


def _reasoning(message: Message) -> str:
    return next((message[key] for key in _REASONING if isinstance(message.get(key), str) and message[key]), "")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _check_answer(message: Message, number: int, answer: str) -> None:
    """Refuses an answer that the template has not written whole, or whose tool arguments it has garbled."""
    content = message["content"]
    parts = [("some of the content", _content(message)), ("the reasoning", _reasoning(message))]
    garbled = isinstance(content, list) and (repr(content) in answer or _json(content) in answer)
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        values = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not values or _json(values) not in answer:  # which shows the call, also where a template names no tool
            parts += [("a tool call", text) for text in (name, *_texts_in(values))]
        garbled |= bool(values) and (_json(_json(values)) in answer or repr(values) in answer)
    for what, text in parts:
        if not _holds(answer, text):
            raise BadRowError(f"the chat template leaves out {what} of message {number + 1}; {_CURE}")
    if garbled:
        raise BadRowError(f"the chat template garbles message {number + 1}; give another chat_template")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _holds(rendered: str, text: str) -> bool:
    """Tells whether a text's words stand in order in the rendered one. Spacing, escapes and think tags may differ."""
    if text.strip() in rendered:
        return True
    place = 0
    for word in re.findall(r"\w+", re.sub(r"</?think>", " ", text)):
        if (place := rendered.find(word, place)) < 0:
            return False
        place += len(word)
    return True
