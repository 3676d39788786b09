"""Each PC with its boards as one client of Flower. It needs the extra `flower`.

Flower exchanges adapters as float arrays. This client takes its files and boards from its own SuperNode's
`--node-config`. But a SuperNode runs any app that its SuperLink is given, and a SuperLink asks for no login.
So keep the SuperLink on loopback, and join PCs through SSH tunnels.
"""

import contextlib
import dataclasses
import functools
import inspect
import time
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import Grid
from flwr.serverapp import strategy as library

from espflock import defaults
from espflock.cluster.where import Where
from espflock.errors import RunError, UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import Adapter, check_output
from espflock.modes.federated.boards import Federation, score_held_out
from espflock.modes.federated.interface import Masters
from espflock.progress import Observer
from espflock.tasks import open_task
from espflock.tasks.task import Task
from espflock.template import Template
from espflock.training.aggregation import from_floats, to_floats
from espflock.training.rounds import Rounds

_OF_ITS_DATA = ("data", "val", "group", "prompt-column", "answer-column")
_OF_A_NODE = ("model", *_OF_ITS_DATA, "tokenizer", "context", "clients", "cadence", "boards")
_OF_ITS_BOARDS = ("ports", "sim", "reference")
_LOCAL_ROUNDS = 2
_SEED_STRIDE = 104_729
_JOINING_S = 120.0
_MESSAGE_LIFE_S = 365 * 24 * 3600.0
_EQUAL_WEIGHT = "num-pcs"  # a metric that every client gives as 1
_CLASSES = {name: getattr(library, name) for name in library.__all__}
_WRAPPERS = {name: kind for name, kind in _CLASSES.items() if name.startswith("DifferentialPrivacy")}
_STRATEGIES = {
    name: kind
    for name, kind in _CLASSES.items()
    if issubclass(kind, library.FedAvg) and not name.startswith("FedXgb")  # those exchange trees
}
_MOST_PCS = 10_000

client_app = ClientApp()


@client_app.train()
def _train(message: Message, context: Context) -> Message:
    config = _config(message)
    _refuse_proximal_term(config.get("proximal-mu"))
    if "clipping_norm" in config:  # from a client-side privacy wrapper. This mod serves the fixed kind too.
        return adaptiveclipping_mod(message, context, _tune)
    return _tune(message, context)


def _tune(message: Message, context: Context) -> Message:
    with _site(message, context) as (task, federation, masters):
        rounds, lines = Rounds(task, federation, masters), []
        while rounds.progress < 1:
            lines.append(rounds.advance())
    metrics: dict[str, Any] = {"num-examples": rounds.an_epoch, "train_loss": lines[-1]["loss"]}
    metrics[_EQUAL_WEIGHT] = 1
    arrays = _arrays(task.adapter(rounds.masters))
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord(metrics)}), reply_to=message)


@client_app.evaluate()
def _evaluate(message: Message, context: Context) -> Message:
    """Beside the figures of no adapter at all."""
    metrics: dict[str, Any] = {_EQUAL_WEIGHT: 1}
    with _site(message, context) as (task, federation, masters):
        for suffix, each in (("", masters), ("_before", task.masters(task.start))):
            scores = score_held_out(federation, each).values()
            metrics[f"loss{suffix}"], metrics[f"accuracy{suffix}"] = task.figures(*scores)
            metrics["num-examples"] = sum(score.units for score in scores)
    metrics = {name: value for name, value in metrics.items() if value is not None}
    content = RecordDict({"metrics": MetricRecord(metrics)})
    if template := task.start.template:  # the server has no data to tell it from
        content["template"] = ConfigRecord({**template.summary()})
    return Message(content, reply_to=message)


def _config(message: Message) -> dict[str, Any]:
    return {name: value for each in message.content.config_records.values() for name, value in each.items()}


def _refuse_proximal_term(mu: float | None) -> None:
    if mu:
        raise UserError(
            f"FedProx's proximal_mu is {mu}, but the boards compute no proximal term. "
            "Use FedAvg, with fewer `local-rounds` if the PCs drift apart."
        )


@contextlib.contextmanager
def _site(message: Message, context: Context) -> Iterator[tuple[Task[Any], Federation, Masters]]:
    """Flower starts a process for each message. Boards keep their files, so meeting them again is quick."""
    node: dict[str, Any] = dict(context.node_config)
    if "model" not in node or node.keys() - {*_OF_A_NODE, *_OF_ITS_BOARDS}:
        raise UserError(
            f"--node-config has {', '.join(node) or 'no keys'}. It needs model, and may have "
            f"{', '.join(_OF_A_NODE[1:] + _OF_ITS_BOARDS)}."
        )
    (arrays,) = message.content.array_records.values()
    config = _config(message)
    tensors = {name: array.numpy() for name, array in arrays.items()}
    settings = {name.replace("-", "_"): node[name] for name in _OF_A_NODE if name in node}
    settings["client_count"] = settings.pop("clients", None)
    settings |= {"rank": min(len(each) for name, each in tensors.items() if name.endswith("A"))}
    settings |= {"targets": defaults.TARGETS}  # as the server's, which has no data to choose by
    settings |= {"rounds": config.get("local-rounds", _LOCAL_ROUNDS), "schedule": "constant"}
    settings |= {name: config[name] for name in ("seed", "rate", "bits") if name in config}
    ports = [port.strip() for port in node.get("ports", "").split(",") if port.strip()]
    where = Where(node.get("sim"), ports, bool(node.get("reference")))
    task = open_task(settings | {"mode": "federated"}, Observer())
    divide, like = functools.partial(task.divide, task.read()), task.start
    if config.get("model-sha256", like.base_sha256) != like.base_sha256:
        raise UserError(f"The server has another model than {node['model']}. Give every PC the same file.")
    try:
        masters = task.masters(from_floats(like, tensors))
    except ValueError as error:
        raise UserError(f"The server sent no adapter for {task.name}: {error}.") from None
    with task.federation(divide, where) as federation:
        number, seed, rate = config.get("server-round", 1), task.settings.seed, task.settings.rate
        left = 1 - (number - 1) / config["server-rounds"] if "server-rounds" in config else 1
        task.change(seed=seed + _SEED_STRIDE * number & defaults.MAX_SEED, rate=max(rate * left, 0.0001))
        yield task, federation, masters


class _PatientGrid:
    """Flower waits for ever for clients to join, and an hour for their answers. Boards need the opposite."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._join_by: float | None = time.monotonic() + _JOINING_S
        self.templates: set[Template] = set()  # of the clients that learn pairs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_node_ids(self) -> list[int]:
        nodes = list(self._grid.get_node_ids())
        if self._join_by and time.monotonic() > self._join_by:
            raise RunError(
                f"{len(nodes)} PC(s) joined in {_JOINING_S:.0f} s, and the strategy waits for more. "
                "Start their SuperNodes and tunnels, or lower `pcs`."
            )
        return nodes

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None) -> Iterable[Message]:
        """With no timeout: the SuperLink itself answers for a client whose heartbeats have stopped."""
        self._join_by = None  # from now on, giving up would lose what has been trained
        messages = list(messages)
        for message in messages:
            message.metadata.ttl = _MESSAGE_LIFE_S
        replies = list(self._grid.send_and_receive(messages, timeout=None))
        told = (each.content.get("template") for each in replies if each.has_content())
        self.templates |= {Template.of(dict(each)) for each in told if each}
        if len(self.templates) > 1:
            raise UserError("The PCs word their questions differently. Give all of them pairs of one form.")
        return replies


def serve(
    strategy: library.Strategy,
    grid: Grid,
    model: FilePath,
    output: FilePath,
    *,
    rounds: int,
    rank: int | None = None,
    seed: int = 0,
    bits: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """For a ServerApp. Saves the adapter that did best on the clients' held-out data, or the fresh one.

    `config` may give the clients a `rate`, and `local-rounds` among their boards for each of these `rounds`.
    """
    _refuse_proximal_term(getattr(getattr(strategy, "strategy", strategy), "proximal_mu", None))
    start = open_task({"model": model, "rank": rank or None, "seed": seed, "bits": bits}, Observer()).start
    check_output(output)  # now, and not after the last round
    seen: dict[int, ArrayRecord] = {}
    told = {**(config or {}), "model-sha256": start.base_sha256, "seed": seed, "server-rounds": rounds}
    told |= {"bits": bits} if bits else {}
    result = strategy.start(
        cast(Grid, patient := _PatientGrid(grid)),
        _arrays(start),
        rounds,
        train_config=ConfigRecord(dict(told)),
        evaluate_config=ConfigRecord(dict(told)),
        evaluate_fn=seen.__setitem__,
    )
    scores: dict[int, Any] = dict(result.evaluate_metrics_clientapp)
    if not (scores and result.train_metrics_clientapp):
        raise RunError("No client trained and evaluated. Their SuperNodes' logs say why.")

    def gain(number: int) -> tuple[float, float]:
        each = scores[number]
        return each.get("accuracy", 0) - each.get("accuracy_before", 0), each["loss_before"] - each["loss"]

    best = max(scores, key=gain)
    kept = gain(best) > (0, 0)
    adapter = from_floats(start, {name: each.numpy() for name, each in seen[best].items()}) if kept else start
    dataclasses.replace(adapter, template=next(iter(patient.templates), None)).save(output)
    summary = {"adapter": str(output), "adapter_sha256": adapter.sha256, "best_round": best * kept}
    for name in ("loss", "accuracy"):
        before = scores[best].get(f"{name}_before")
        summary |= {f"{name}_before": before, f"{name}_after": scores[best].get(name) if kept else before}
        summary[f"{name}_last"] = scores[max(scores)].get(name)
    return summary


def _arrays(adapter: Adapter) -> ArrayRecord:
    """Single precision holds a master exactly."""
    return ArrayRecord({name: Array(each.astype(np.float32)) for name, each in to_floats(adapter).items()})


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
        usual["weighted_by_key"] = _EQUAL_WEIGHT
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
