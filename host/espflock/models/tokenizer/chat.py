"""A model's chat template, which is Jinja from a stranger's file and so runs in a sandbox."""

import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from espflock.errors import UserError

_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")  # a tag of `transformers`
_TODAY = datetime.date(2025, 1, 1)  # the real date would give another adapter each day


def source_in(value: object) -> str | None:
    """A file has one template, or a list of named ones."""
    if isinstance(value, list):
        named = (each for each in value if isinstance(each, dict) and each.get("name") == "default")
        value = next(named, {}).get("template")
    return value if isinstance(value, str) and value.strip() else None


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # `bos_token` and the like

    def __call__(self, turns: Sequence[tuple[str, str]]) -> str:
        """Each turn is a role and its text."""
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return str(self._compiled.render(messages=messages, add_generation_prompt=False, **self.tokens))
        except Exception as error:  # a template can raise whatever Python can
            raise UserError(
                f"The model's chat template fails on a chat of {', '.join(role for role, _ in turns)}: "
                f"{str(error)[:200]!r}.\n"
                "Give it chats that it accepts, or word the pairs yourself as `prompt` and `completion`."
            ) from None

    @functools.cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source)
        return sandbox.from_string(source, {"raise_exception": refuse, "strftime_now": _TODAY.strftime})
