"""A pipeline that does not wait for each token: a table guesses the next ones, and the head checks them."""

from typing import Any

from espflock.cluster.loading import Loading
from espflock.cluster.upload import key_of
from espflock.models.model import Model
from espflock.modes.pipeline import Pipeline
from espflock.modes.speculative.planning import fits, plan

__all__ = ["fits", "load", "plan"]


class Speculative(Pipeline):
    """On the host it is the pipeline, with a table for the lead board."""

    def _loadings(self, model: Model) -> list[Loading]:
        lead, *others = super()._loadings(model)
        lead.files.append(table := self._plan.details.table)
        lead.mode, lead.settings = "speculative", {"table": key_of(table)}
        return [lead, *others]

    def report(self) -> dict[str, Any]:
        (counts,) = self._cluster.answers([self._cluster.ask(self._owners[0], "guesses")])
        counted = dict(zip(("checked", "right", "drafted"), counts, strict=True))
        return super().report() | {"speculation": counted | {"table_bytes": self._plan.details.size}}


load = Speculative
