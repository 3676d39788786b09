"""Each PC with its boards as one client of Flower. It needs the extra `flower`.

Flower exchanges adapters as float arrays. This client takes its files and boards from its own SuperNode's
`--node-config`. But a SuperNode runs any app that its SuperLink is given, and a SuperLink asks for no login.
So keep the SuperLink on loopback, and join PCs through SSH tunnels.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from espflock import defaults
from espflock.api.federating import Federating
from espflock.api.federations import assemble
from espflock.api.flower_strategies import EQUAL_WEIGHT
from espflock.cluster.where import Where
from espflock.errors import RunError, UserError
from espflock.files import FilePath
from espflock.models.adapter import Adapter, check_output
from espflock.models.classifier.model import Classifier, is_classifier
from espflock.models.classifier.quantised import quantise_classifier
from espflock.modes.federated.interface import Federation, Masters
from espflock.modes.opened import Model
from espflock.progress import Observer
from espflock.training.aggregation import from_floats, to_floats
from espflock.training.merit import figures
from espflock.training.rounds import RoundInputs, Rounds, persist

_OF_A_NODE = ("model", "data", "val", "group", "tokenizer", "context", "clients", "cadence", "boards")
_OF_ITS_BOARDS = ("ports", "sim", "reference")
_LOCAL_ROUNDS = 2
_SEED_STRIDE = 104_729
_JOINING_S = 120.0
_MESSAGE_LIFE_S = 365 * 24 * 3600.0

client_app = ClientApp()


def _train(message: Message, context: Context) -> Message:
    config = _config(message)
    _refuse_proximal_term(config.get("proximal-mu"))
    if "clipping_norm" in config:  # from a client-side privacy wrapper. This mod serves the fixed kind too.
        return adaptiveclipping_mod(message, context, _tune)
    return _tune(message, context)


def _tune(message: Message, context: Context) -> Message:
    with _site(message, context) as (round_inputs, federation, masters):
        rounds, lines = Rounds(round_inputs, federation, masters), []
        while rounds.progress < 1:
            lines.append(rounds.advance())
    metrics: dict[str, Any] = {"num-examples": round_inputs.an_epoch, "train_loss": lines[-1]["loss"]}
    metrics[EQUAL_WEIGHT] = 1
    arrays = _arrays(round_inputs.model.adapter(rounds.masters))
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord(metrics)}), reply_to=message)


def _evaluate(message: Message, context: Context) -> Message:
    """Beside the figures of no adapter at all."""
    metrics: dict[str, Any] = {EQUAL_WEIGHT: 1}
    with _site(message, context) as (round_inputs, federation, masters):
        for suffix, each in (("", masters), ("_before", round_inputs.model.start)):
            scores = persist(federation, each, lambda: federation.score(list(round_inputs.held_out))).values()
            metrics[f"loss{suffix}"], metrics[f"accuracy{suffix}"] = figures(round_inputs.model, scores)
            metrics["num-examples"] = sum(score.units for score in scores)
    metrics = {name: value for name, value in metrics.items() if value is not None}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


client_app.train()(_train)
client_app.evaluate()(_evaluate)


def _config(message: Message) -> dict[str, Any]:
    return {name: value for each in message.content.config_records.values() for name, value in each.items()}


def _refuse_proximal_term(mu: float | None) -> None:
    if mu:
        raise UserError(
            f"FedProx's proximal_mu is {mu}, but the boards compute no proximal term. "
            "Use FedAvg, with fewer `local-rounds` if the PCs drift apart."
        )


@contextlib.contextmanager
def _site(message: Message, context: Context) -> Iterator[tuple[RoundInputs, Federation, Masters]]:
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
    settings = {name.replace("clients", "client_count"): node[name] for name in _OF_A_NODE if name in node}
    settings |= {"rank": min(len(each) for name, each in tensors.items() if name.endswith("A"))}
    settings |= {"rounds": config.get("local-rounds", _LOCAL_ROUNDS), "schedule": "constant"}
    settings |= {name: config[name] for name in ("seed", "rate") if name in config}
    ports = [port.strip() for port in node.get("ports", "").split(",") if port.strip()]
    where = Where(node.get("sim"), ports, bool(node.get("reference")))
    federating = Federating(settings, where, None)
    model = federating.study.model
    like = model.adapter(model.start)
    if config.get("model-sha256", like.base_sha256) != like.base_sha256:
        raise UserError(f"The server has another model than {node['model']}. Give every PC the same file.")
    try:
        masters = model.masters(from_floats(like, tensors))
    except ValueError as error:
        raise UserError(f"The server sent no adapter for {model.name}: {error}.") from None
    with assemble(federating.study, where, Observer()) as assembly:
        round_inputs = federating.round_inputs(assembly)
        number, recipe = config.get("server-round", 1), round_inputs.recipe
        left = 1 - (number - 1) / config["server-rounds"] if "server-rounds" in config else 1
        recipe = dataclasses.replace(
            recipe,
            seed=recipe.seed + _SEED_STRIDE * number & defaults.MAX_SEED,
            rate=max(recipe.rate * left, 0.0001),
        )
        yield dataclasses.replace(round_inputs, recipe=recipe), assembly.federation, masters


class _PatientGrid:
    """Flower waits for ever for clients to join, and an hour for their answers. Boards need the opposite."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._join_by: float | None = time.monotonic() + _JOINING_S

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
        return self._grid.send_and_receive(messages, timeout=None)


def serve(
    strategy: Strategy,
    grid: Grid,
    model: FilePath,
    output: FilePath,
    *,
    rounds: int,
    rank: int | None = None,
    seed: int = 0,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """For a ServerApp. Saves the adapter that did best on the clients' held-out data, or the fresh one.

    `config` may give the clients a `rate`, and `local-rounds` among their boards for each of these `rounds`.
    """
    _refuse_proximal_term(getattr(getattr(strategy, "strategy", strategy), "proximal_mu", None))
    if is_classifier(model):
        start = Adapter.fresh(
            quantise_classifier(Classifier.load(model)), rank or defaults.CLASSIFIER_RANK, seed
        )
    else:
        start = Adapter.fresh(Model.open(model, None).quantised, rank or defaults.RANK, seed)
    check_output(output)  # now, and not after the last round
    seen: dict[int, ArrayRecord] = {}
    told = {**(config or {}), "model-sha256": start.base_sha256, "seed": seed, "server-rounds": rounds}
    result = strategy.start(
        cast(Grid, _PatientGrid(grid)),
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
    adapter.save(output)
    summary = {"adapter": str(output), "adapter_sha256": adapter.sha256, "best_round": best * kept}
    for name in ("loss", "accuracy"):
        before = scores[best].get(f"{name}_before")
        summary |= {f"{name}_before": before, f"{name}_after": scores[best].get(name) if kept else before}
        summary[f"{name}_last"] = scores[max(scores)].get(name)
    return summary


def _arrays(adapter: Adapter) -> ArrayRecord:
    """Single precision holds a master exactly."""
    return ArrayRecord({name: Array(each.astype(np.float32)) for name, each in to_floats(adapter).items()})
