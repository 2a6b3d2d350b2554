"""Renders chats by a model's template, finds each answer in the text, and checks that nothing of it is lost."""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar

from onward import UsageError
from onward.recipes.checks import TRUTH
from onward.recipes.finetune.layouts import BadRowError
from onward.recipes.finetune.rows import Message, Row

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
_HIDDEN_TAGS = {"<think>": "zq7xo", "</think>": "zq7xc"}  # stand for the tags where a template would cut them out
_FEW_ANSWERS = 4  # for which it is quickest to render each
_CURE = "remove that, or give another chat_template or template_args"


class _Turn(NamedTuple):
    """What a template writes around the content of a question, and around that of its answer."""

    asked: tuple[str, str]
    answered: tuple[str, str]

    def filled(self, question: str, answer: str, text: str, place: int) -> list[str] | None:
        """Gives the two pieces of such a turn, if it stands at that place. A template may strip a content."""
        pieces = []
        for (opening, closing), content in ((self.asked, question), (self.answered, answer)):
            forms = (opening + form + closing for form in (content, content.strip()))
            if (piece := next((form for form in forms if text.startswith(form, place)), None)) is None:
                return None
            pieces.append(piece)
            place += len(piece)
        return pieces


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

    def identity(self) -> list[Any]:
        """Lists all that the rendered text depends on, beside the tokenizer's own tokens."""
        source = self._tokenizer.chat_template or self._plain
        return [source, dict(self._arguments), self._model_stops, _date_codes(self.date) if self.is_dated else None]

    def ensure(self) -> None:
        """Gives the tokenizer a plain template if it has none."""
        self._tokenizer.chat_template = self._tokenizer.chat_template or self._plain

    def check_arguments(self) -> None:
        """Refuses arguments that the template cannot read, and would ignore in silence."""
        for name in self._arguments:
            if not name.isidentifier():
                raise UsageError(f"template_args has the key {name!r}; write {{name: value}}, with the space")
            if not re.search(rf"\b{name}\b", str(self._tokenizer.chat_template)):
                raise UsageError(f"the chat template does not read {name} of template_args; respell or remove it")

    def replace_source(self, source: Any) -> None:
        self._tokenizer.chat_template = source
        for name, attribute in vars(Template).items():
            if isinstance(attribute, cached_property):
                vars(self).pop(name, None)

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
            return self.render(row, row.messages) == self.render(row, row.messages, to_answer=True)
        return False

    def prompt(self, row: Row) -> str:
        """Renders a chat that is to be answered."""

        def checked(form: Row) -> str:
            text = self.render(form, form.messages, to_answer=True)
            self._check_given(form, range(len(form.messages)), text)
            return text

        return _in_first_form(row, checked)

    def conversations(self, row: Row) -> list[list[str]]:
        """Renders a chat as lists of text that is given and text that is learned, in turn.

        Each answer follows just the text that the model would be prompted with. Some templates rewrite earlier
        turns, as by dropping their reasoning, and the next answer then begins a new list.
        """
        try:
            return _in_first_form(row, self._conversations)
        except BadRowError:
            with suppress(BadRowError):
                if self._may_write_think_tags and any(map(_has_reasoning, row.messages)):
                    return _in_first_form(row, partial(self._conversations, mends=True))
            raise

    def _conversations(self, row: Row, *, mends: bool = False) -> list[list[str]]:
        """Splits one form of a chat into its pieces.

        Rendering all that leads to each answer takes the square of a chat's length. So once a plain turn has come out
        as it stands in the whole chat, others like it are only looked up there.
        """
        found: list[list[str]] = [[]]
        answers, checked, before, turn = row.answers(), 0, "", None
        whole = self.render(row, row.messages[: answers[-1] + 1]) if len(answers) > _FEW_ANSWERS else ""
        for number in answers:
            contents = _plain_turn(row.messages[checked : number + 1]) if whole and checked else None
            pieces = turn.filled(*contents, whole, len(before)) if turn and contents else None
            if pieces is None or number == answers[-1]:
                asked, answer = self._checked_exchange(row, checked, number, mends)
                if not asked.startswith(before):
                    found.append([])
                    before = ""
                pieces = [asked[len(before) :], self._stopped(row, number, answer)]
                if not whole.startswith(asked + pieces[1]):
                    whole = ""
                elif contents and not turn and asked == self.render(row, row.messages[:number], to_answer=True):
                    turn = _turn_of(pieces, contents)
            found[-1] += pieces
            checked, before = number + 1, before + "".join(pieces)
        return found

    def _checked_exchange(self, row: Row, checked: int, number: int, mends: bool) -> tuple[str, str]:
        """Gives an answer and its prompt, after checking the messages from `checked` on.

        With `mends`, reasoning that the template would drop stands in think tags before the answer.
        """
        message = row.messages[number]
        try:
            asked, answer = self._exchange(row, number)
            _check_answer(message, number, answer)
        except BadRowError:
            if not (mends and _has_reasoning(message)):
                raise
            asked, answer = self._exchange(replace(row, messages=[*row.messages[:number], _hidden(message)]), number)
            _check_answer(message, number, answer)
            if "</think>" in answer or asked.rstrip().endswith("</think>"):
                raise  # the template has closed the reasoning itself, as where thinking is switched off
            for tag, hidden in _HIDDEN_TAGS.items():
                answer = answer.replace(hidden, tag)
            asked, answer = self._after_prompt(row, number, asked, answer)
        self._check_given(row, range(checked, number), asked)
        if message.get("tool_calls") and self.hides_tools(row):
            raise BadRowError(
                f"message {number + 1} calls a tool, but the chat template leaves out the tools; describe them in a "
                "system message, or give another chat_template"
            )
        return asked, answer

    def _after_prompt(self, row: Row, number: int, asked: str, answer: str) -> tuple[str, str]:
        """Moves to the prompt the opening tag that generation would be given."""
        prompt, text = self.render(row, row.messages[:number], to_answer=True), asked + answer
        return (prompt, text[len(prompt) :]) if text.startswith(prompt) else (asked, answer)

    @cached_property
    def _may_write_think_tags(self) -> bool:
        """A template with a markup of its own for reasoning must not be given another."""
        source = str(self._tokenizer.chat_template)
        return "</think>" in source or not re.search("think|reasoning", source, re.IGNORECASE)

    def hides_tools(self, row: Row) -> bool:
        """Tells whether the model sees a row's tools neither through the template nor in the system's message."""
        if not row.tools:
            return False
        names = [str(tool.get("function", tool).get("name")) for tool in row.tools]
        system = " ".join(_content(message) for message in row.messages if message["role"] in ("system", "developer"))
        if all(name in system for name in names):
            return False

        def is_same_without(form: Row) -> bool:
            asked = form.messages[: form.answers()[0]]
            return self.render(form, asked, to_answer=True) == self.render(
                replace(form, tools=None), asked, to_answer=True
            )

        with suppress(BadRowError):
            return _in_first_form(row, is_same_without)
        return False

    def _exchange(self, row: Row, number: int) -> tuple[str, str]:
        """Gives the text that prompts an answer, and the answer's own."""
        prompt = self.render(row, row.messages[:number], to_answer=True)
        whole = self.render(row, row.messages[: number + 1])
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The two may differ anywhere, as where the system's text moves to the last turn. Only their ends are compared.
        marked = _marked(row.messages[: number + 1], number - 1)
        _, mark, opening = self.render(row, marked[:-1], to_answer=True).rpartition(_MARK)
        _, also, rest = self.render(row, marked).rpartition(_MARK)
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
            between = self.render(row, [*chat, reply]).rpartition(_MARK)[0]
            if opened := [
                stop for stop in self._stop_texts if re.search(rf"{re.escape(stop)}\s*(<\w+>\s*)?\Z", between)
            ]:
                return answer + opened[0]
        return answer + self._stop_texts[0]

    @cached_property
    def _ending(self) -> str:
        """What the template writes after the last answer's content."""

        def ending(row: Row) -> str:
            _, mark, text = self.render(row, row.messages).rpartition(_MARK)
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
            if _MARK not in self.render(row, _marked(row.messages[: numbers.stop], number), to_answer=True):
                raise BadRowError(
                    f"the chat template leaves out message {number + 1}, the {message['role']}'s; {_CURE}"
                )

    def render(self, row: Row, messages: list[Message], *, to_answer: bool = False) -> str:
        """Renders messages. An argument such as "no" becomes a boolean, unless the template prints or compares it."""
        self.ensure()
        rendered, arguments = (
            partial(self._rendered, row, messages, to_answer),
            {**self._arguments, **row.template_args},
        )
        text = rendered(arguments)
        for name, word in arguments.items():
            if isinstance(word, str) and word.lower() in TRUTH:
                with suppress(BadRowError):  # a template that needs a text
                    if rendered(arguments | {name: _MARK}) == text:
                        meant = arguments | {name: TRUTH[word.lower()]}
                        text, arguments = rendered(meant), meant
        return text

    def _rendered(self, row: Row, messages: list[Message], to_answer: bool, arguments: dict[str, Any]) -> str:
        try:
            if self.is_dated:
                source = self._tokenizer.get_chat_template(tools=row.tools)
                arguments = arguments | {"chat_template": _FIXED_DATE + source, "date_codes": _date_codes(self.date)}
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


def _plain_turn(messages: list[Message]) -> tuple[str, str] | None:
    """Gives the contents of a question and its answer that have nothing which a template may treat in another way."""
    if [message["role"] for message in messages] != ["user", "assistant"]:
        return None
    if any(message.keys() - {"role", "content", "weight"} or "think>" in _content(message) for message in messages):
        return None
    return _content(messages[0]), _content(messages[1])


def _turn_of(pieces: list[str], contents: tuple[str, str]) -> _Turn | None:
    """Gives None unless it is beyond doubt where each content stands."""
    around = []
    for piece, content in zip(pieces, contents, strict=True):
        if not content or content != content.strip() or piece.count(content) != 1:
            return None
        around.append(piece.partition(content)[::2])
    return _Turn(*around)


def _has_reasoning(message: Message) -> bool:
    return bool(_reasoning(message)) or "</think>" in _content(message)


def _hidden(message: Message) -> Message:
    """Puts an answer's reasoning before its content, in tags that a template does not know."""
    text = _content(message)
    if reasoning := _reasoning(message):
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    for tag, hidden in _HIDDEN_TAGS.items():
        text = text.replace(tag, hidden)
    changed = {key: item for key, item in message.items() if key not in _REASONING} | {"content": text}
    return _with_parts(changed) if isinstance(message["content"], list) else changed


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
