"""Taking a federated run from its last checkpoint to its best adapter."""

from collections.abc import Callable, Mapping
from typing import Any

from espflock.devices.names import shown
from espflock.modes.federated.interface import Federation, Masters, Score
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.training import stopping
from espflock.training.merit import comparison, figures, harmed_classes, merit, total
from espflock.training.rounds import Line, RoundInputs, Rounds, persist

_TRAINED_TO_SCORED = 2  # tokens or rows


def client_records(
    round_inputs: RoundInputs, boards: Mapping[str, str], **scores: Mapping[str, Score]
) -> list[dict[str, Any]]:
    """A client has figures if a held-out part has its name. `scores` are named as for `comparison`."""
    return [
        {"name": name, "board": boards.get(name), "rows": share.examples}
        | comparison(
            round_inputs.model, **{when: [own[name]] if name in own else [] for when, own in scores.items()}
        )
        for name, share in round_inputs.clients.items()
    ]


class FederatedTrainer:
    """`masters` are those after the rounds that `run` has recorded."""

    def __init__(
        self,
        round_inputs: RoundInputs,
        federation: Federation,
        run: Run,
        masters: Masters,
        observer: Observer,
        on_round: Callable[[Line], object] | None = None,
    ) -> None:
        self._round_inputs, self._federation, self._run = round_inputs, federation, run
        self._observer, self._on_round = observer, on_round
        self._rounds = Rounds(round_inputs, federation, masters, run.steps())
        self._validations: list[Any] = list(run.record.get("validations", []))
        held_out = sum(share.units for share in round_inputs.held_out.values())
        self._every = round_inputs.recipe.val_every or _TRAINED_TO_SCORED * held_out

    def train(self) -> Masters:
        """Returns the best, which it leaves in the run's folder."""
        round_inputs, rounds, run, observer = self._round_inputs, self._rounds, self._run, self._observer
        if not self._validations:
            self._validate()
        if round_inputs.rounds is None:
            observer.phase("Training", round_inputs.budget - rounds.units, round_inputs.model.unit)
        else:
            observer.phase("Training", round_inputs.rounds - rounds.number, "rounds")
        while not self._is_over():
            before = rounds.units
            line = rounds.advance()
            line.update(accuracy=None, held_out_loss=None, by_client={})
            for board in line["late"]:
                observer.note(
                    f"Board {shown(board)} was late, so round {rounds.number} took what it had done."
                )
            if self._is_due():
                line |= self._validate()
            if round_inputs.aggregator:
                round_inputs.aggregator.save_updates(run.updates(rounds.number))
            run.add_step(line)
            run.add_checkpoint(rounds.number, round_inputs.model.adapter(rounds.masters).save)
            observer.advance(rounds.units - before if round_inputs.rounds is None else 1, line["loss"])
            if self._on_round:
                self._on_round(line)
        return self._conclude()

    def _is_over(self) -> bool:
        patience = 0 if self._round_inputs.script is not None else self._round_inputs.recipe.patience
        return self._rounds.progress >= 1 or stopping.is_exhausted(self._validations, patience)

    def _is_due(self) -> bool:
        rounds, script = self._rounds, self._round_inputs.script
        if rounds.progress >= 1:
            return True
        if script is not None:
            return script[rounds.number - 1]["held_out_loss"] is not None
        return bool(rounds.units - self._validations[-1]["tokens"] >= self._every)

    def _validate(self) -> Line:
        round_inputs, federation, rounds = self._round_inputs, self._federation, self._rounds
        scores = persist(federation, rounds.masters, lambda: federation.score(list(round_inputs.held_out)))
        if not scores:  # the boards that hold such rows are gone
            return {}
        loss, accuracy = figures(round_inputs.model, scores.values())
        epoch = max(rounds.units - 1, 0) // round_inputs.an_epoch + 1
        validation: Line = {"step": rounds.number, "epoch": epoch, "tokens": rounds.units}
        validation |= {"loss": loss, "accuracy": accuracy, "scores": scores}
        self._validations.append(validation)
        self._run.tally(federation.tally())
        self._run.update(validations=list(self._validations), **self._figures(None))
        self._observer.validated(validation)
        own = {
            name: figures(round_inputs.model, [scores[name]])[1]
            for name in round_inputs.clients
            if name in scores
        }
        return {"accuracy": accuracy, "held_out_loss": loss, "by_client": own}

    def _scores(self, validation: Mapping[str, Any] | None) -> dict[str, Score]:
        """Of the parts that every validation had: those on a deployed board are lost with it."""
        return {
            name: Score(*score)
            for name, score in (validation["scores"].items() if validation else ())
            if all(name in other["scores"] for other in self._validations)
        }

    def _figures(self, best: Mapping[str, Any] | None) -> dict[str, Any]:
        chosen = {"before": self._validations[0], "after": best, "last": self._validations[-1]}
        scores = {when: self._scores(validation) for when, validation in chosen.items()}
        boards = {name: seat.board for name, seat in self._federation.seats().items()}
        overall = comparison(
            self._round_inputs.model, **{when: each.values() for when, each in scores.items()}
        )
        return overall | {"clients": client_records(self._round_inputs, boards, **scores)}

    def _choose(self) -> tuple[Mapping[str, Any], list[str]]:
        """The best validation that harms no class, and the classes that a higher score would have cost."""
        model, first = self._round_inputs.model, self._validations[0]
        if not self._scores(first):
            return first, []
        totals = [(each, total(self._scores(each).values())) for each in self._validations]
        ranked = sorted(totals, key=lambda each: merit(model, each[1]), reverse=True)
        harms = [(each, harmed_classes(model, totals[0][1], score)) for each, score in ranked]
        return next(each for each, harmed in harms if not harmed), harms[0][1]

    def _conclude(self) -> Masters:
        model, run = self._round_inputs.model, self._run
        best, harmed = self._choose()
        masters = model.read(run.checkpoint(best["step"])) if best["step"] else model.start
        adapter = model.adapter(masters)
        adapter.save(run.adapter_path)
        seconds = sum(line["seconds"] for line in run.steps())
        run.update(
            **self._figures(best),
            harmed_classes=harmed,
            adapter_sha256=adapter.sha256,
            best_step=best["step"],
            rounds=self._rounds.number,
            tokens_trained=self._rounds.units,
            tokens_per_s=self._rounds.units / seconds,
            stopped_early=self._rounds.progress < 1,
            roles=self._federation.roles(),
        )
        return masters
