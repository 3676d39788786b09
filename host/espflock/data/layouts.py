"""What a record means: a text, a question with its answer, or a chat."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from espflock.data.grids import name_key
from espflock.data.notes import listed, quoted
from espflock.data.text import clean
from espflock.errors import UserError

Turns = tuple[tuple[str, str], ...]  # earlier questions, each with its answer

# The names that data sets use. One in an earlier row wins, and two in one row are a doubt.
_QUESTIONS = (
    "prompt",
    "question instruction query request utterance user",
    "input",
    "text sentence message",
    "command",
)
_ANSWERS = (
    "completion",
    "answer response reply output assistant target",
    "label_text label_name",
    "intent label result command action category class sentiment emotion summary translation",
)
_CHATS = ("messages", "conversations", "conversation")
_DETAILS = ("input", "context")  # which go on the lines after a question
_SYSTEMS = ("system", "system_prompt")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_LITERAL = ("prompt", "completion")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_EXACT = 1e15  # JSON's numbers are read as floats
_CURE = "Give each record `text`, or name its question and answer with --prompt-column and --answer-column."
key_of = functools.lru_cache(maxsize=256)(name_key)  # which every record asks for again


class Columns(NamedTuple):
    """The keys of the question and the answer, as far as the user named them."""

    prompt: str | None = None
    answer: str | None = None


class Content(NamedTuple):
    text: str  # what is learned
    prompt: str = ""
    is_bare: bool = False  # a question and its answer, which are yet to be put into a template
    system: str = ""
    earlier: Turns = ()


class Meaning(NamedTuple):
    contents: list[Content]  # none, if the record is blank
    keys: Collection[str]  # that they came from
    remark: tuple[str, str] | None = None  # for `Notes.add`


def is_header(names: Collection[str], columns: Columns) -> bool:
    """True of keys that hold something to learn, or that the user named."""
    if any(columns):
        return any(name and key_of(name) in names for name in columns)
    is_pair = all(_candidates(names, rows) for rows in (_QUESTIONS, _ANSWERS)) and len(names) > 1
    return is_pair or not {"text", *_LITERAL, *_CHATS}.isdisjoint(names)


def meaning_of(fields: Mapping[str, object], columns: Columns, spare: Collection[str | None]) -> Meaning:
    """`spare` keys have another use. A null is None, and counts as blank."""
    if not any(columns) and (chat := _of_chat(fields)):
        return chat
    spare = set(spare) - {name and key_of(name) for name in columns}
    keys = (k for k, value in fields.items() if k not in spare and (value is not None or k not in _LITERAL))
    question, answer = _pair_among(tuple(keys), columns)
    if question and answer:
        if not (_is_blank(fields[question]) and _is_blank(fields[answer])):
            return _of_pair(fields, question, answer, columns)
        if _is_blank(fields.get("text")):  # a table may have all three columns
            return Meaning([], ())
    elif not _is_text(fields, question, answer):
        raise UserError(_fault(fields, question, answer))
    text = _string("text", fields["text"]).rstrip()
    return Meaning([Content(text)] if text else [], ("text",))


def _candidates(keys: Collection[str], rows: tuple[str, ...]) -> list[str]:
    found = ([key for key in keys if {key, key.removesuffix("s")} & set(row.split())] for row in rows)
    return next(filter(None, found), [])


@functools.lru_cache(maxsize=256)
def _pair_among(keys: tuple[str, ...], columns: Columns) -> tuple[str | None, str | None]:
    named = [name and key_of(name) for name in columns]
    if named[0] and named[0] == named[1]:
        raise UserError(f"--prompt-column and --answer-column are both {quoted(named[0])}.\nChange one.")
    for at, (role, rows) in enumerate((("prompt", _QUESTIONS), ("answer", _ANSWERS))):
        if (given := named[at]) and given not in keys:
            raise UserError(f"there is no {quoted(given)}.\nGive --{role}-column one of {listed(keys)}.")
        found = [given] if given else _candidates([key for key in keys if key not in named], rows)
        if len(found) > 1:
            raise UserError(f"which of {listed(found)} is the {role}?\nName it with --{role}-column.")
        if any(columns) and not found:
            raise UserError(f"which of {listed(keys)} is the {role}?\nName it with --{role}-column.")
        named[at] = found[0] if found else None
    return named[0], named[1]


def _is_text(fields: Mapping[str, object], question: str | None, answer: str | None) -> bool:
    """Not if `text` is half of a pair. One that holds the other half already lacks nothing."""
    if (text := fields.get("text")) is None or (other := question or answer) in _LITERAL:
        return False
    return other in ("text", None) or _is_blank(value := fields[other or ""]) or f"{value}" in f"{text}"


def _fault(fields: Mapping[str, object], question: str | None, answer: str | None) -> str:
    if question == "text":
        return "`text` is null.\nFill it, or remove the record."
    if question and fields.get("text") is not None:
        return (
            f"is `{question}` the question, and `text` its answer?\nIf so, give --prompt-column {question} "
            f"--answer-column text. To learn `text` alone, rename `{question}` to `_{question}`."
        )
    if question or answer:
        absent = {"prompt": "`completion`", "completion": "`prompt`"}.get(question or answer or "")
        absent = absent or ("answer" if question else "question")
        return f"the record has `{question or answer}` but no {absent}, among {listed([*fields])}.\n{_CURE}"
    return f"the record has no text under a known key. Its keys are {shown(list(fields))}.\n{_CURE}"


def _of_pair(fields: Mapping[str, object], question: str, answer: str, columns: Columns) -> Meaning:
    if _is_blank(fields[answer]):
        raise UserError(f"`{answer}` is empty, so there is nothing to learn.\nFill it, or remove the record.")
    if (question, answer) == _LITERAL:
        return Meaning(
            [Content(_string(answer, fields[answer]), _string(question, fields[question]))], _LITERAL
        )
    details = [] if columns.prompt else [key for key in _DETAILS if key in fields.keys() - {question, answer}]
    systems = [key for key in _SYSTEMS if key in fields.keys() - {question, answer}]
    if not (prompt := _lines(fields, question, *details)):
        raise UserError(
            f"`{question}` is empty, so the answer has no question.\nFill it, or remove the record."
        )
    content = Content(_lines(fields, answer), prompt, True, _lines(fields, *systems))
    remark = None if all(columns) else ("Read as question and answer", f"`{question}` and `{answer}`")
    return Meaning([content], (question, answer, *details, *systems), remark)


def _of_chat(fields: Mapping[str, object]) -> Meaning | None:
    """Each answer is learned after the turns before it."""
    keys = [key for key in _CHATS if not _is_blank(fields.get(key))][:1]
    if all(isinstance(fields.get(key), list) for key in _LITERAL):
        keys = list(_LITERAL)
    elif not keys or all(isinstance(fields.get(key), str) for key in _LITERAL):
        return None
    if (parts := [_list_in(fields[key]) for key in keys]) == [None] and is_header(
        fields.keys() - _CHATS, Columns()
    ):
        return None  # a conversation's number or title
    systems = [key for key in _SYSTEMS if key in fields]
    system, asked, contents = _lines(fields, *systems), "", []
    earlier: Turns = ()
    for role, text, is_learned in (
        turn for key, part in zip(keys, parts, strict=True) for turn in _turns(key, part)
    ):
        if role == "system" and not (asked or earlier):
            system = f"{system}\n{text}".strip()
        elif role != "assistant":
            asked = f"{asked}\n{text}".strip()
        elif asked and text:
            contents += [Content(text, asked, True, system, earlier)] * is_learned
            earlier, asked = (*earlier, (asked, text)), ""
        else:
            cause = "follows no question" if text else "is empty"
            raise UserError(f"an answer in this chat {cause}.\nMend that turn, or remove it.")
    if not earlier:
        raise UserError(
            "this chat has no answer, so there is nothing to learn.\nAdd one, or remove the record."
        )
    remark = ("Left out", "questions that end a chat, with no answer") if asked else None
    return Meaning(contents, (*keys, *systems), remark)


def _list_in(value: object) -> list[object] | None:
    """A table's cell holds it as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, list) else None


def _turns(key: str, messages: list[object] | None) -> Iterator[tuple[str, str, bool]]:
    """Each one's role and text, and whether it is to be learned."""
    for message in [None] if messages is None else messages:
        if not isinstance(message, dict):
            raise UserError(
                f'`{key}` is no list of turns.\nWrite each as {{"role": "user", "content": "Hi"}}.'
            )
        turn = {key_of(name): value for name, value in message.items() if value is not None}
        name, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value", ""))
        if turn.get("tool_calls") or turn.get("function_call"):
            raise UserError(
                "an answer in this chat calls a tool.\nWrite the call as the text of its `content`."
            )
        if not (role := _ROLES.get(str(name).strip().lower())):
            raise UserError(f"a turn has the role {shown(name)}.\nUse system, user and assistant.")
        parts = content if isinstance(content, list) else [content]
        texts = (
            _string("content", each.get("text", each) if isinstance(each, dict) else each) for each in parts
        )
        yield role, "\n".join(texts).strip(), turn.get("weight", 1) != 0


def _is_blank(value: object) -> bool:
    return value is None or not str(value).strip()


def _lines(fields: Mapping[str, object], *keys: str) -> str:
    """A class's number, or true or false, is a text too."""
    lines = []
    for key in keys:
        if isinstance(value := fields[key], float) and abs(value) < _EXACT:
            value = f"{value:.15g}"
        if not _is_blank(value):
            lines.append(_string(key, json.dumps(value) if isinstance(value, bool) else value).strip())
    return "\n".join(filter(None, lines))


def _string(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise UserError(f"`{key}` is {shown(value)}, not a string.\nWrite it as one text in double quotes.")
    if found := _NOT_TEXT.search(value):
        raise UserError(f"`{key}` holds {found[0]!a}, which is padding or half a character.\nRemove it.")
    return clean(value)


def shown(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
