"""Tuning with one group of the data to a board: federated, or each alone."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from espflock import defaults
from espflock.api.federations import Assembly, assemble
from espflock.api.resuming import changed, fields_of, located, resumable, same_boards, stored_settings
from espflock.api.studies import Inputs, RowsStudy, Shares, TextStudy, open_study
from espflock.cluster.where import Where
from espflock.devices import names
from espflock.errors import UserError
from espflock.files import FilePath
from espflock.models.experts import Experts
from espflock.modes.federated.deployed import DeployedBoards
from espflock.modes.federated.interface import Masters
from espflock.progress import Observer
from espflock.runs.history import last_part
from espflock.runs.record import RUNS, START_FILE, Run
from espflock.training.aggregation import Aggregator, read_updates
from espflock.training.cadence import RoundSettings
from espflock.training.federated import FederatedTrainer
from espflock.training.hand_over import HandOver, choose_start
from espflock.training.local import LocalTrainer
from espflock.training.recipe import Recipe
from espflock.training.rounds import Line, RoundInputs, persist

Callback = Callable[[Line], object]

_FILES = ("model", "data", "val", "adapter", "tokenizer")
_FINGERPRINTS = {
    "model_sha256": "model",
    "start_sha256": "earlier adapter",
    "aggregate_sha256": "file of --aggregate",
    "data_sha256": "data",
}
_NOT_WHEN_ALONE = ("rounds", "fraction", "cadence", "anchor", "max_anchor", "meta_controller", "aggregate")


def federate(
    model: FilePath,
    data: FilePath | None = None,
    *more_data: FilePath,
    where: Where,
    mode: str = "federated",
    clients: int | None = None,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    on_round: Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Hands back the adapter that scored best on held-out data; in `local` and `experts`, one a client.

    `options` are fields of `Inputs`, `RoundSettings` and `Recipe`. Without `data`, deployed boards train on
    the rows that `learn` gave them. `on_round` gets each line of rounds.jsonl.
    """
    settings = {name: value for name, value in options.items() if value is not None}
    if not defaults.mode_named(mode).in_rounds:
        raise UserError(f"The mode is '{mode}'. Choose federated, local or experts.")
    if settings.get("boards") and not where.reference:
        raise UserError("--boards names the boards that --reference stands for. Add that, or use --sim.")
    if len(lengths := [f"--{name}" for name in ("rounds", "tokens", "epochs") if name in settings]) > 1:
        raise UserError(f"Both {lengths[0]} and {lengths[1]} say how long to train. Give one of them.")
    for name in _NOT_WHEN_ALONE if defaults.MODES[mode].alone else ():
        if name in settings:
            raise UserError(f"--{name.replace('_', '-')} is for --mode federated. Leave it out.")
    settings |= {"model": model, "data": data, "mode": mode, "client_count": clients}
    settings |= located(**{name: settings.get(name) for name in _FILES})
    for role in settings.keys() & {"checkpoint_board", "evaluation_board"}:  # a name may change
        settings[role] = names.mac_of(settings[role]) or settings[role]
    settings["more_data"] = [located(data=each)["data"] for each in more_data]
    return Federating(settings, where, observer, on_round).begin(Path(runs))


def replay(
    run: FilePath,
    *,
    where: Where | None = None,
    observer: Observer | None = None,
    on_round: Callback | None = None,
    **moved: Any,
) -> dict[str, Any]:
    """Repeats a run's rounds with the batch counts that it recorded, as a new run beside it.

    It uses the same boards, unless `where` names others. `moved` gives the new place of a file.
    """
    earlier = Run.open(Path(run))
    if not earlier.in_rounds:
        raise UserError(f"{run} has no rounds. Its command and seed are enough to repeat it exactly.")
    settings = _stored(earlier, replay=run, **moved)
    federating = Federating(settings, same_boards(settings, where), observer, on_round, earlier)
    return federating.begin(
        earlier.folder.absolute().parent if Path(run).name in ("", "..") else Path(run).parent
    )


def resume_rounds(
    run: Run,
    step: int | None,
    where: Where | None,
    observer: Observer | None,
    on_round: Callback | None,
    **moved: Any,
) -> dict[str, Any]:
    """From the last checkpoint; or from that after round `step`, as a new run."""
    settings = _stored(run, **moved)
    if (replayed := settings.get("replay")) and not Path(str(replayed)).exists():  # both may have moved
        settings |= located(replay=run.folder.absolute().parent / last_part(str(replayed)))
    return Federating(settings, same_boards(settings, where), observer, on_round, run).resume(run, step)


class Federating:
    """Fingerprints among the `settings` are those of the `earlier` run, and must still hold."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        where: Where,
        observer: Observer | None,
        on_round: Callback | None = None,
        earlier: Run | None = None,
    ) -> None:
        self._settings, self._where = settings, where
        self._observer, self._on_round = observer or Observer(), on_round
        inputs, round_settings, recipe = (
            fields_of(kind, settings) for kind in (Inputs, RoundSettings, Recipe)
        )
        if "where" not in settings and (unknown := settings.keys() - {*inputs, *round_settings, *recipe}):
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        if earlier and settings.get("data") is None:  # the boards are the clients
            inputs["client_count"] = None
        if earlier and settings.get("learned_rows"):
            inputs["adapter"] = str(earlier.folder / START_FILE)
        self._aggregator = Aggregator(inputs["aggregate"]) if inputs.get("aggregate") else None
        inputs["aggregate"] = self._aggregator and self._aggregator.spec
        self.study = study = open_study(
            Inputs(**inputs), recipe, self._observer, settings.get("model_sha256")
        )
        usual: dict[str, Any] = defaults.CLASSIFIER_ANCHORS if study.model.unit == "rows" else {}
        self._round_settings = RoundSettings(**usual | round_settings)
        self._is_local = study.inputs.is_alone
        if self._is_local and study.recipe.schedule not in ("linear", "constant"):
            raise UserError(f"In --mode {study.inputs.mode}, --schedule is linear or constant.")
        if not (self._is_local or self._round_settings.rounds or study.recipe.tokens or study.recipe.epochs):
            self._round_settings = dataclasses.replace(
                self._round_settings, rounds=defaults.CLASSIFIER_ROUNDS
            )
        is_replay = settings.get("replay") and not self._is_local  # alone, the seed is enough
        self._script = _script(Path(settings["replay"])) if is_replay else None
        if earlier and study.inputs.learned_rows:
            study.inputs = dataclasses.replace(study.inputs, adapter=settings.get("adapter"))
        self._has_start = bool(earlier or study.inputs.adapter or study.inputs.data)
        self._fingerprints()

    def begin(self, runs: Path) -> dict[str, Any]:
        with assemble(self.study, self._where, self._observer) as assembly:
            model, boards = self.study.model, assembly.federation
            if not self._has_start and isinstance(boards, DeployedBoards):
                model.start = choose_start(self.round_inputs(assembly), boards)
            run = Run.create(runs, model.name, self._record(assembly))
            return self._carry_on(run, assembly, model.start)

    def resume(self, run: Run, chosen: int | None) -> dict[str, Any]:
        step, masters = self._latest(run) if chosen is None else (chosen, self._restored(run, chosen))
        if self._aggregator and step:
            updates = map(run.updates, range(1, step + 1))
            if not np.array_equal(self._aggregator.catch_up(self.study.model, updates), masters):
                self._observer.note(
                    f"{self._aggregator.spec} gives other results for the same updates, so no two of its "
                    "runs are alike, resumed or not. Seed its random numbers, and keep state in variables."
                )
        with assemble(self.study, self._where, self._observer) as assembly:
            record = self._record(assembly)
            run = run if chosen is None else run.fork(self.study.model.name)
            run.resume(step, record)
            return self._carry_on(run, assembly, masters)

    def round_inputs(self, assembly: Assembly) -> RoundInputs:
        study, data = self.study, (assembly.clients, assembly.held_out)
        return RoundInputs(
            study.model, *data, study.recipe, self._round_settings, self._aggregator, self._script
        )

    def _fingerprints(self, assembly: Assembly | None = None) -> dict[str, str]:
        """Raises UserError unless they are the earlier run's."""
        start = self.study.model.adapter(self.study.model.start)
        found = {"model_sha256": start.base_sha256, "start_sha256": start.sha256}
        found["aggregate_sha256"] = self._aggregator.sha256 if self._aggregator else ""
        if assembly:
            found["data_sha256"] = _digest(assembly.clients, assembly.held_out)
        for key, value in found.items():
            if self._settings.get(key, value) != value:
                raise changed(_FINGERPRINTS[key], self.study.val_repeats and key == "data_sha256")
        return found

    def _record(self, assembly: Assembly) -> dict[str, Any]:
        study = self.study
        return {
            **dataclasses.asdict(study.inputs),
            **dataclasses.asdict(study.recipe),
            **({} if self._is_local else dataclasses.asdict(self._round_settings)),
            **self._fingerprints(assembly),
            "client_count": len(assembly.clients),
            "replay": self._settings.get("replay"),
            "where": dataclasses.asdict(self._where),
        }

    def _restored(self, run: Run, step: int) -> Masters:
        """Raises UserError unless every checkpoint that could still be the best is whole."""
        run.check_lines(step, every=True)
        for number in range(1, step + 1) if self._aggregator else ():
            read_updates(run.updates(number))
        for validation in run.record.get("validations", []):
            if 0 < validation["step"] < step:
                self.study.model.read(run.checkpoint(validation["step"]))
        return self.study.model.read(run.checkpoint(step))

    def _latest(self, run: Run) -> tuple[int, Masters]:
        for step in run.checkpoints():
            try:
                return step, self._restored(run, step)
            except UserError as error:
                self._observer.note(f"{error}\nGoing back to the checkpoint before it.")
        return 0, self.study.model.start

    def _carry_on(self, run: Run, assembly: Assembly, masters: Masters) -> dict[str, Any]:
        federation, round_inputs, observer = assembly.federation, self.round_inputs(assembly), self._observer
        with resumable(run, observer), run:
            try:
                run.update(source=assembly.source, unit=round_inputs.model.unit)
                if isinstance(federation, DeployedBoards):
                    round_inputs.model.adapter(round_inputs.model.start).save(run.folder / START_FILE)
                if self._is_local:
                    LocalTrainer(
                        round_inputs, federation, run, self._local_batches(round_inputs), observer
                    ).train()
                else:
                    masters = FederatedTrainer(
                        round_inputs, federation, run, masters, observer, self._on_round
                    ).train()
                if isinstance(self.study, TextStudy) and self.study.inputs.mode == "experts":
                    self._save_experts(run, self.study)
                if isinstance(federation, DeployedBoards) and isinstance(self.study, RowsStudy):
                    observer.phase("Comparing the result with each board's own adapter")
                    hand_over = HandOver(round_inputs.model, federation, run, self.study.overlap)
                    hand_over.offer(masters, sums_up=self.study.held_out is None)
                run.update(**persist(federation, masters, federation.report))
            finally:
                run.tally(federation.tally())
                run.save_samples(assembly.samples)
        return run.result()

    def _save_experts(self, run: Run, study: TextStudy) -> None:
        files = {client["name"]: Path(client["adapter"]) for client in run.record["clients"]}
        experts = {name: study.model.adapter(study.model.read(path)) for name, path in files.items()}
        Experts(experts, study.router()).save(run.folder, files)

    def _local_batches(self, round_inputs: RoundInputs) -> dict[str, int]:
        """--tokens and --epochs count for each client."""
        recipe, model = round_inputs.recipe, round_inputs.model
        if not (recipe.tokens or recipe.epochs):
            return dict.fromkeys(round_inputs.clients, defaults.LOCAL_BATCHES)
        return {
            name: math.ceil(recipe.budget(share.units) / model.batch_units(share))
            for name, share in round_inputs.clients.items()
        }


def _stored(run: Run, **moved: Any) -> dict[str, Any]:
    round_settings = [RoundSettings] * (run.record["settings"]["mode"] == "federated")
    return stored_settings(run, Inputs, Recipe, *round_settings, **moved)


def _digest(*divisions: Shares) -> str:
    keys = [[(name, share.key) for name, share in shares.items()] for shares in divisions]
    return hashlib.sha256(ascii(keys).encode()).hexdigest()


def _script(folder: Path) -> Sequence[Line]:
    run = Run.open(folder)
    lines = list(run.steps())
    whole = len(lines) == run.record.get("rounds", len(lines)) == (lines[-1]["round"] if lines else 0)
    if not (whole and lines):
        raise UserError(
            f"The list of rounds in {folder} is empty or damaged, so that run cannot be replayed."
        )
    return lines
