"""One of Flower's strategies, from the names and arguments in a run's config. It needs the extra `flower`."""

import inspect
import tomllib
from collections.abc import Mapping
from typing import Any

from flwr.serverapp import strategy as library

from espflock.errors import UserError, check_range

EQUAL_WEIGHT = "num-pcs"  # a metric that every client gives as 1

_CLASSES = {name: getattr(library, name) for name in library.__all__}
_WRAPPERS = {name: kind for name, kind in _CLASSES.items() if name.startswith("DifferentialPrivacy")}
_STRATEGIES = {
    name: kind
    for name, kind in _CLASSES.items()
    if issubclass(kind, library.FedAvg) and not name.startswith("FedXgb")  # those exchange trees
}
_MOST_PCS = 10_000


def build_strategy(name: str, privacy: str = "", arguments: str = "", pcs: int = 1) -> library.Strategy:
    """`arguments`, such as "q=0.2, clipping_norm=1", go to the strategy or to its `privacy` wrapper.

    Each round waits for `pcs` clients, and takes all that are there.
    """
    if name not in _STRATEGIES:
        raise UserError(
            f"`strategy` is {name}. Give one of: {', '.join(_STRATEGIES)}. A wrapper goes in `privacy`."
        )
    if privacy and privacy not in _WRAPPERS:
        raise UserError(f"`privacy` is {privacy}. Give one of: {', '.join(_WRAPPERS)}.")
    check_range("pcs", pcs, 1, _MOST_PCS)
    try:
        given = tomllib.loads(f"arguments = {{{arguments}}}")["arguments"]
    except tomllib.TOMLDecodeError:
        raise UserError(f'`arguments` is "{arguments}". Write them as in "eta=0.1, tau=0.01".') from None
    usual: dict[str, Any] = {f"min_{use}_nodes": pcs for use in ("train", "evaluate", "available")}
    if privacy:  # the noise hides one client's change only among changes of equal weight
        usual["weighted_by_key"] = EQUAL_WEIGHT
    strategy = _construct(_STRATEGIES[name], usual, given)
    if privacy:
        strategy = _construct(_WRAPPERS[privacy], {"strategy": strategy, "num_sampled_clients": pcs}, given)
    if given:
        raise UserError(f"{name} takes no {', '.join(given)}. Correct `arguments`, or `privacy`.")
    return strategy


def _construct(
    kind: type[library.Strategy], usual: Mapping[str, Any], given: dict[str, Any]
) -> library.Strategy:
    """Takes its own arguments out of `given`."""
    own = {name: given.pop(name) for name in inspect.signature(kind).parameters if name in given}
    try:
        return kind(**{**usual, **own})
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{kind.__name__} cannot start: {str(error).rstrip('.')}. Correct `arguments`."
        ) from None
