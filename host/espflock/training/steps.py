"""Training in a pipeline, one update after another."""

import contextlib
from collections.abc import Iterator
from typing import Any

from espflock.cluster.where import Where
from espflock.data.corpus import Window, balanced
from espflock.errors import check_range
from espflock.models.adapter import Adapter
from espflock.models.cost import Workload
from espflock.models.reference.fixed import MEASURE, WEIGHT_ONE
from espflock.modes.interface import Checkpoints, Prompt, Step
from espflock.modes.session import Session, choose_sampling, open_session
from espflock.progress import Observer
from espflock.runs.record import Run
from espflock.tasks.task import ALL
from espflock.tasks.text import TextTask
from espflock.tasks.writing import encode_prompt
from espflock.training.schedule import IMPORTANCE_TEXTS, Course
from espflock.training.trainer import Hooks, Trainer, Validation, best_of, is_exhausted

_SAMPLE_TOKENS = 60
_SAMPLE_TEMPERATURE = 0.5  # small models loop at 0
_SAMPLE_ANSWERS = 5
_SHORTEST_INTERVAL = 1024  # tokens between validations
_USUAL_INTERVAL = 4096
_TRAINED_TO_SCORED = 4  # tokens, with those of prompts; scoring then takes about a tenth of the time
_MOST_CHECKS = 50


class StepTrainer(Trainer):
    task: TextTask
    _boards: Session

    def __init__(self, task: TextTask, hooks: Hooks) -> None:
        check_range("--checkpoint-seconds", hooks.checkpoint_seconds or 0, 0, 10**6)
        super().__init__(task, hooks)
        settings, self._held_out = task.settings, self.dataset.held_out[ALL]
        (self._windows,) = balanced([self.dataset.groups[ALL]], hooks.observer.note)
        if settings.ewc:
            task.start_from(task.start.with_prior(task.start))
        prompt = encode_prompt(task.model, settings.prompt, task.context, task.template)
        self._sample = Prompt(prompt, min(_SAMPLE_TOKENS, task.context - len(prompt)))
        self._course = Course(self._windows, settings.budget(self._windows.targets), settings)
        self._questions = task.questions_to_judge_by(self.dataset)
        self._timed_tokens, self._timed_s = 0, 0.0
        as_read = self.dataset.groups[ALL]  # and not as balanced, since older runs recorded that
        self._fingerprints["windows_sha256"] = [as_read.sha256, self._held_out.sha256]

    @contextlib.contextmanager
    def connected(self, where: Where, adapter: Adapter | None) -> Iterator[None]:
        task, adapter = self.task, adapter or self.task.start
        workload = Workload.for_training(task.context, adapter.rank).with_adapter(adapter)
        window = round(self._windows.positions / len(self._windows))
        prompt = window + 1 - round(self._windows.targets / len(self._windows))
        hints: dict[str, Any] = {"window": window, "prompt": prompt, "batch": task.settings.batch}
        hints["least_context"] = max(self._windows.least_context, self._held_out.least_context)
        hints["has_own_rank"] = task.earlier is not None
        with open_session(task.model, adapter, workload, where, self._observer, **hints) as self._boards:
            yield

    def _restored(self, run: Run, step: int) -> Adapter:
        run.check_lines(step, every=self.task.settings.schedule == "adaptive")
        adapter = self._adapter_at(run, step)
        if not (validations := [each for each in run.record.get("validations", ()) if each["step"] <= step]):
            raise run.damage("at `validations`")
        self._adapter_at(run, best_of(validations)["step"])
        if prior := self.task.start.prior:
            return adapter.with_prior(prior.adapter, Adapter.load(run.importance_path, self.task.model))
        return adapter

    def _train(self) -> None:
        task, run, mode, course = self.task, self._run, self._boards.mode, self._course
        run.update(**mode.report())
        course.skip(run.steps())
        if not self._validations:
            self._validate("Held-out answers before" if self._questions else "Held-out loss before")
        elif "exact_match" not in self._validations[0]:  # an older run began by the loss, and goes on by it
            self._questions = None
        if "text_before" not in run.record:
            self._write_samples("before", self._validations[0])
        if task.start.prior and not course.step:
            self._measure_importance()
        self._train_to_the_end()
        best, trained = best_of(self._validations), course.done
        losses = {"loss_after": best["loss"], "loss_last": self._validations[-1]["loss"]}
        lengths = {"tokens_trained": trained, "tokens_with_prompts": course.computed}
        adapter = self._keep(best, **losses, **lengths, stopped_early=trained < course.tokens)
        if best["step"] != course.step:
            mode.restore(adapter)
        self._write_samples("after", best)
        run.update(**mode.report())

    def _measure_importance(self) -> None:
        """For elastic weight consolidation: each master's squared gradient on text that the adapter writes.

        So the text that it has learned from is not needed.
        """
        task, mode, tokenizer = self.task, self._boards.mode, self.task.model.source.tokenizer
        self._observer.phase("Recalling what the adapter knows", IMPORTANCE_TEXTS * task.context)
        texts = [[tokenizer.start] for _ in range(IMPORTANCE_TEXTS)]
        prompts = dict.fromkeys(range(IMPORTANCE_TEXTS), Prompt([tokenizer.start], task.context))
        for number, token in mode.generate(prompts, choose_sampling(task.model, 1, task.settings.seed)):
            texts[number].append(token)
            self._observer.advance(1)
        self._observer.phase("Measuring what matters to it")
        windows = [Window([*text, tokenizer.end][: task.context + 1]) for text in texts]
        prior = mode.consolidate([Step([window], [WEIGHT_ONE], MEASURE) for window in windows]).prior
        assert prior
        prior.importance.save(self._run.importance_path)

    def _train_to_the_end(self) -> None:
        course, observer, settings = self._course, self._observer, self.task.settings
        # Once an epoch for a short text, which is soon memorised.
        scored = self._held_out.positions * self._windows.targets // self._windows.positions
        floor = max(_SHORTEST_INTERVAL, _TRAINED_TO_SCORED * scored, course.tokens // _MOST_CHECKS)
        every = settings.val_every or max(min(self._windows.targets, _USUAL_INTERVAL), floor)
        if self._questions:
            observer.validated(dict(self._validations[-1]))
        observer.phase("Training", course.positions - course.computed)
        while (validated := self._validations[-1]["tokens"]) != course.tokens:
            if is_exhausted(self._validations, settings.patience):
                return
            if course.done < (due := min((validated // every + 1) * every, course.tokens)):
                self._train_until(due)
            if course.done == course.tokens:
                observer.phase("Fetching the adapter")
            self._run.add_checkpoint(course.step, self._boards.mode.adapter().save)
            with observer.interlude():
                self._validate("Validating")
            observer.validated(dict(self._validations[-1]))

    def _train_until(self, due: int) -> None:
        course, run, hooks, seconds = self._course, self._run, self._hooks, self._boards.seconds
        first, started, before = course.step, seconds(), (self._timed_tokens - course.computed, self._timed_s)

        def save(count: int, adapter: Adapter) -> None:
            self._record_rate()
            run.add_checkpoint(first + count, adapter.save)

        checkpoints = Checkpoints(save, course.positions - course.computed, hooks.checkpoint_seconds)
        for line in course.train(self._boards.mode, due, checkpoints, hooks.observer):
            self._timed_tokens, self._timed_s = before[0] + course.computed, before[1] + seconds() - started
            run.add_step(line)
            if hooks.on_step:
                hooks.on_step(line)
            if hooks.on_epoch and line["ends_epoch"]:
                hooks.on_epoch(line)
        self._record_rate()

    def _record_rate(self) -> None:
        self._tally()
        if self._timed_s:
            self._run.update(tokens_per_s=self._timed_tokens / self._timed_s)

    def _validate(self, phase: str) -> None:
        course, mode = self._course, self._boards.mode
        loss, tops = self.task.score_in(mode, self._held_out, phase)
        latest: dict[str, Any] = {"step": course.step, "epoch": course.epoch, "tokens": course.done}
        latest["loss"] = loss
        if questions := self._questions:
            share, wrong = questions.judge(mode, tops)
            latest |= {"exact_match": share, "questions": len(questions), "wrong": wrong}
            # Another place in the list each time, so that the live view does not repeat itself.
            turn = len(self._validations) % (len(wrong) or 1)
            latest["wrong_answers"] = questions.answers(mode, wrong[turn : turn + 1])
            if not self._validations:
                self._run.record |= {"exact_match_before": share, "questions": len(questions)}
        validations = [*self._validations, latest]
        self._run.update(validations=validations, loss_before=validations[0]["loss"])

    def _write_samples(self, when: str, validation: Validation) -> None:
        """Answers to some held-out questions, or else a text. --prompt asks for the text in any case."""
        task, mode, found = self.task, self._boards.mode, dict[str, Any]()
        if questions := self._questions:
            self._observer.phase(f"Writing answers {when}")
            found[f"answers_{when}"] = answers = questions.answers(mode, questions.spread(_SAMPLE_ANSWERS))
            found[f"text_{when}"] = "{question} {answer}".format(**answers[0])
            if when == "after":
                found["exact_match_after"] = validation["exact_match"]
                found["exact_match_last"] = self._validations[-1]["exact_match"]
                found["wrong_answers"] = questions.answers(mode, validation["wrong"])
        if task.settings.prompt or not questions:
            self._observer.phase(f"Writing a sample {when}")
            sampling = choose_sampling(task.model, _SAMPLE_TEMPERATURE, task.settings.seed)
            (sample,) = self._boards.write([self._sample], sampling, Observer(), task.template)
            found[f"text_{when}"] = sample["text"]
        self._run.update(**found)
