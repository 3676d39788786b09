"""The record of a deployment, which each of its boards holds: the model, its adapter and its boards."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from espflock.devices.names import shown

CLASSIFIER, TEXT = "classifier", "text"
_SHORT = 12  # digits of a hash


@dataclass(frozen=True)
class Deployment:
    """Boards that the first release deployed know only the model."""

    model: str  # its hash
    kind: str | None = None
    name: str | None = None
    adapter: str | None = None  # the hash of the one that `deploy` left
    boards: tuple[str, ...] = ()  # MACs; a language model's lead is the first

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """From what a board reports, or from `summary`."""
        fields = {field.name: record.get(field.name) for field in dataclasses.fields(cls)}
        return cls(**fields | {"boards": tuple(fields["boards"] or ())})  # type: ignore[arg-type]

    @classmethod
    def described_by(cls, about: Mapping[str, Any]) -> Self:
        """From a board's model.json."""
        boards = [mac for _, mac, _ in about.get("boards", ())]
        known = {"model": about["sha256"], "kind": about["kind"], "name": about["name"], "boards": boards}
        return cls.of(about.get("deployed", known))

    def summary(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"boards": list(self.boards)}

    def __str__(self) -> str:
        text = f"{self.name or 'the model'} ({self.model[:_SHORT]})"
        if self.adapter:
            text += f", deployed with the adapter {self.adapter[:_SHORT]}"
        if len(self.boards) > 1:
            lead, *others = map(shown, self.boards)
            text += f", on {len(self.boards)} boards: the lead {lead}, and {', '.join(others)}"
        return text
