"""Fine-tuning, and the record that it leaves."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espflock import defaults
from espflock.api.federating import resume_rounds
from espflock.api.planning import training_workload
from espflock.api.resuming import changed, fields_of, located, resumable, same_boards, stored_settings
from espflock.api.studies import VAL_IS_ALL
from espflock.cluster.connection import demo_boards
from espflock.cluster.where import Where
from espflock.data.corpus import balanced
from espflock.demo import SHIP_LOG, SHIP_LOG_HELD_OUT
from espflock.errors import UserError, check_range
from espflock.files import FilePath
from espflock.models.adapter import Adapter
from espflock.modes.interface import Prompt
from espflock.modes.opened import Model, base_of
from espflock.modes.session import Session, choose_context, choose_sampling, open_session
from espflock.progress import Observer
from espflock.runs.record import RUNS, Run
from espflock.training import stopping
from espflock.training.consolidation import consolidate
from espflock.training.recipe import Recipe, choose_recipe
from espflock.training.trainer import Callback, Hooks, StepInputs, Trainer

_SAMPLE_TOKENS = 60
_SAMPLE_TEMPERATURE = 0.5  # small models loop at 0
_FINGERPRINTS = {
    "model_sha256": "model",
    "windows_sha256": "text or the tokenizer",
    "start_sha256": "earlier adapter",
}


@dataclass(frozen=True)
class Inputs:
    model: str
    data: str
    tokenizer: str | None = None
    val: str | None = None
    adapter: str | None = None
    trust_tokenizer: bool = False
    context: int | None = None
    prompt: str = ""
    preset: str | None = None


def train(
    model: FilePath,
    data: FilePath,
    *,
    where: Where,
    val: FilePath | None = None,
    adapter: FilePath | None = None,
    preset: str | None = None,
    context: int | None = None,
    prompt: str = "",
    tokenizer: FilePath | None = None,
    trust_tokenizer: bool = False,
    checkpoint_seconds: float | None = None,
    runs: FilePath = RUNS,
    observer: Observer | None = None,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    **recipe: Any,
) -> dict[str, Any]:
    """Hands back the adapter that scored best on held-out text. `recipe` holds fields of `Recipe`.

    `on_step` gets each line of steps.jsonl, and `on_epoch` the last of each whole pass over the text.
    """
    files = located(model=model, tokenizer=tokenizer, data=data, val=val, adapter=adapter)
    inputs = Inputs(**files, trust_tokenizer=trust_tokenizer, context=context, prompt=prompt, preset=preset)
    hooks = Hooks(observer or Observer(), checkpoint_seconds, on_step, on_epoch)
    tuning = _Tuning(inputs, recipe, where, hooks)
    with tuning.session(tuning.inputs.start) as session:
        run = Run.create(Path(runs), tuning.model.loaded.name, tuning.record())
        return tuning.carry_on(run, session)


def resume(
    run: FilePath,
    *,
    where: Where | None = None,
    checkpoint_seconds: float | None = None,
    observer: Observer | None = None,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    **moved: Any,
) -> dict[str, Any]:
    """Goes on from a run's last checkpoint; or from the checkpoint file that `run` names, as a new run.

    It uses the same boards, unless `where` names others. `model`, `tokenizer`, `data`, `more_data`, `val`,
    `adapter` and `aggregate` give the new place of a file that has moved.
    """
    opened, chosen = Run.holding(Path(run))
    hooks = Hooks(observer or Observer(), checkpoint_seconds, on_step, on_epoch)
    with opened.locked():
        if not (opened.in_rounds or "windows_sha256" in opened.record["settings"]):
            raise UserError(f"{run} is not a run of `train`, so it cannot be resumed.")
        if opened.record.get("status") == "finished" and chosen is None:
            return opened.result()
        if opened.in_rounds:
            return resume_rounds(opened, chosen, where, observer, on_step, **moved)
        return _resume_steps(opened, chosen, where, hooks, **moved)


def _resume_steps(
    opened: Run, chosen: int | None, where: Where | None, hooks: Hooks, **moved: Any
) -> dict[str, Any]:
    stored = stored_settings(opened, Inputs, Recipe, **moved)
    inputs, recipe = (fields_of(kind, stored) for kind in (Inputs, Recipe))
    tuning = _Tuning(Inputs(**inputs), recipe, same_boards(stored, where), hooks, stored.get("model_sha256"))
    for key, what in _FINGERPRINTS.items():
        if tuning.record()[key] != stored.get(key):
            raise changed(what, tuning.val_repeats and key == "windows_sha256")

    step, adapter = tuning.latest(opened) if chosen is None else (chosen, tuning.restored(opened, chosen))
    with tuning.session(adapter) as session:
        if chosen is not None:
            opened = opened.fork(tuning.model.loaded.name)
        opened.resume(step, tuning.record())
        return tuning.carry_on(opened, session)


class _Tuning:
    def __init__(
        self,
        inputs: Inputs,
        options: dict[str, Any],
        where: Where,
        hooks: Hooks,
        trained_on: str | None = None,
    ) -> None:
        check_range("--checkpoint-seconds", hooks.checkpoint_seconds or 0, 0, 10**6)
        self.model = model = Model.open(
            inputs.model, inputs.tokenizer, inputs.trust_tokenizer, trained_on or base_of(inputs.adapter)
        )
        earlier = model.read_adapter(inputs.adapter)
        recipe = choose_recipe(inputs.preset, options, earlier)
        self._context = context = choose_context(model.loaded.name, model.quantised.shape, inputs.context)
        self._inputs = dataclasses.replace(inputs, context=context)
        self._where, self._hooks = where, hooks
        reader = model.reader(context, hooks.observer)
        text = reader.read(inputs.data)
        val = None if inputs.val is None else reader.read(inputs.val)
        self.val_repeats = bool(val and not text.without(val))
        if self.val_repeats:
            hooks.observer.note(VAL_IS_ALL)
        training, held_out = (
            (text.without(val), val) if val and not self.val_repeats else text.hold_out(recipe.seed)
        )
        if held_out is val and len(training) < len(text):
            hooks.observer.note("Examples that are in --val too are left out of training.")
        self._windows_sha256 = [training.sha256, held_out.sha256]  # as read, since older runs recorded that
        (training,) = balanced([training], hooks.observer.note)
        start = earlier or Adapter.fresh(model.quantised, recipe.rank, recipe.seed, recipe.targets)
        self.inputs = StepInputs(start.with_prior(start) if recipe.ewc else start, training, held_out, recipe)
        prompt = model.encode_prompt(inputs.prompt, context)
        self._sample = Prompt(prompt, min(_SAMPLE_TOKENS, context - len(prompt)))

    def record(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            **dataclasses.asdict(self._inputs),
            **dataclasses.asdict(inputs.recipe),
            "model_sha256": self.model.quantised.sha256,
            "windows_sha256": self._windows_sha256,
            "start_sha256": inputs.start.sha256,
            "where": dataclasses.asdict(self._where),
        }

    def restored(self, run: Run, step: int) -> Adapter:
        """The adapter after that step. Raises UserError unless all that the run needs from then is whole."""
        model = self.model.quantised
        run.check_lines(step, every=self.inputs.recipe.schedule == "adaptive")
        adapter = Adapter.load(run.checkpoint(step), model)
        if not (validations := [each for each in run.record.get("validations", ()) if each["step"] <= step]):
            raise run.damage("at `validations`")
        if best := stopping.best(validations)["step"]:
            Adapter.load(run.checkpoint(best), model)
        if prior := self.inputs.start.prior:
            return adapter.with_prior(prior.adapter, Adapter.load(run.importance_path, model))
        return adapter

    def latest(self, run: Run) -> tuple[int, Adapter]:
        for step in run.checkpoints():
            try:
                return step, self.restored(run, step)
            except UserError as error:
                self._hooks.observer.note(f"{error}\nGoing back to the checkpoint before it.")
        return 0, self.inputs.start

    def session(self, adapter: Adapter) -> contextlib.AbstractContextManager[Session]:
        training = self.inputs.training
        workload = dataclasses.replace(
            training_workload(self._context, adapter.rank),
            targets=adapter.targets,
            has_prior=adapter.prior is not None,
        )
        window = round(training.positions / len(training))
        return open_session(self.model, adapter, workload, self._where, self._hooks.observer, window=window)

    def carry_on(self, run: Run, session: Session) -> dict[str, Any]:
        """`session` holds the adapter after the steps that `run` has recorded."""
        observer, mode = self._hooks.observer, session.mode

        def tally() -> None:
            run.tally(session.tally())

        with resumable(run, observer), run:
            try:
                run.update(source=session.source, **mode.report())
                trainer = Trainer(self.inputs, run, mode, self._hooks, session.seconds, tally)
                trainer.score_start()
                if "text_before" not in run.record:
                    self._write_sample("before", run, session)
                if self.inputs.start.prior and not any(run.steps()):
                    tokenizer, seed = self.model.loaded.tokenizer, self.inputs.recipe.seed
                    prior = consolidate(mode, tokenizer, self._context, seed, observer).prior
                    assert prior
                    prior.importance.save(run.importance_path)
                trainer.train()
                self._write_sample("after", run, session)
                run.update(**mode.report())
            finally:
                tally()
                run.save_samples(session.samples)
        return run.result()

    def _write_sample(self, when: str, run: Run, session: Session) -> None:
        self._hooks.observer.phase(f"Writing a sample {when}")
        sampling = choose_sampling(self.model, _SAMPLE_TEMPERATURE, self.inputs.recipe.seed)
        (sample,) = session.write([self._sample], sampling, Observer())
        run.update(**{f"text_{when}": sample["text"]})


def demo(
    model: FilePath = defaults.DEMO_MODEL, *, where: Where | None = None, **options: Any
) -> dict[str, Any]:
    """Teaches a story model to keep a ship's log. `options` are those of `train`."""
    where = where or demo_boards(defaults.DEMO_BOARDS, options.get("observer"))
    return train(model, SHIP_LOG, val=SHIP_LOG_HELD_OUT, where=where, **options)
