"""Making a base classifier on the PC."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from espflock import defaults
from espflock.data.notes import Notes, listed, quoted
from espflock.data.rows import Rows
from espflock.data.rows import folds as group_folds
from espflock.data.survey import survey
from espflock.data.tables import Samples, rows_of
from espflock.errors import UserError, check_range
from espflock.models.classifier import fidelity, fitting
from espflock.models.classifier.fitting import SAMPLE_GAP, without_glitches
from espflock.models.classifier.model import MAX_CLASSES, Classifier, is_classifier, quantise_classifier
from espflock.models.classifier.windowing import MAX_LENGTH, Windowing
from espflock.progress import Observer
from espflock.tasks.rows import SATURATED

HIDDEN = (32,)
FOLDS = 5
MAX_FEATURES = 512
MAX_HIDDEN = 512
MAX_LAYERS = 4
_MAX_STATISTICS = 1 << 24  # values of the classes' covariances; 64 MB
_GLITCHES = "Values far from all others of their column may be glitches"
_MOVED = f"{_GLITCHES}, so training moves them closer"


def pretrain(
    table: str | Path,
    output: str | Path,
    *,
    label: str = "label",
    group: str | None = None,
    ignore: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    window: int | None = None,
    hop: int | None = None,
    hidden: Sequence[int] = HIDDEN,
    folds: int = FOLDS,
    seed: int = 0,
    force: bool = False,
    observer: Observer | None = None,
) -> dict[str, Any]:
    """The model learns from every row. Its accuracy is that of models which saw no row of the tested group.

    With `window`, `table` holds raw recordings. `folds=0` skips the validation.
    """
    observer = observer or Observer()
    _check_options(window, hop, hidden, folds, seed)
    _check_output(output, force)
    samples = survey(table, label, group, _names(ignore), _names(keep))
    windowing = _windowing(samples, window, hop or window // 2) if window else None
    features, labels = windowing.features if windowing else samples.columns, samples.labels
    _check_shape(table, len(features), labels, label)
    rows = rows_of(samples, windowing)
    _check_rows(table, rows, labels)

    splits, notes = _split(rows, labels, folds, seed)
    phases = (f"Validating, fold {number} of {len(splits)}" for number in range(1, len(splits) + 1))

    def fit(part: Rows) -> tuple[Classifier, NDArray[np.float64]]:
        observer.phase(next(phases, "Training on all rows"))
        return fitting.fit(part.values, part.labels, features, labels, hidden, seed)

    scores = _validate(splits, labels, lambda part: fit(part)[0])
    model, values = fit(rows)
    model = replace(model, label_column=label, group_column=group, window=windowing)
    fidelity.check(model, values, rows.labels)
    _note_values(samples, model, rows, values)
    result = _save(model, replace(rows, values=values), output, force, samples.notes.sentences() + notes)
    result |= {"rows": len(rows), "groups": len(rows.places()), "folds": len(splits), "seed": seed}
    return result | scores


def import_classifier(
    estimator: Any,
    output: str | Path,
    *,
    rows: ArrayLike | None = None,
    features: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    label: str = "label",
    group: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Saves a fitted `MLPClassifier`, or a `Pipeline` of scalers and one. `labels` renames its `classes_`.

    `rows` are those that it was fitted on. They give the scaling and the classes' statistics.
    """
    from espflock.models.classifier.importing import for_integers, from_scikit_learn  # slow to import

    _check_output(output, force)
    model, is_scaled = from_scikit_learn(estimator, features, labels)
    model = replace(model, label_column=label, group_column=group)
    if rows is None:
        if not is_scaled or fidelity.is_steep(model):
            raise UserError(
                "No scaler tells closely enough what range the board's integers must cover.\n"
                "Pass the rows that it was fitted on, as in import_classifier(model, path, rows=X)."
            )
        note = (
            "Without `rows` the integers were checked only on made-up rows, and the file has no class "
            "statistics, so tuning knows less well where each label lies."
        )
        return _save(for_integers(model, fidelity.probes(model)), None, output, force, [note])
    given = _values(rows, model)
    answered = model.logits(given).argmax(axis=1)
    mended = without_glitches(given, answered)
    model, notes = for_integers(model, given, [mended, given]), Notes()
    cells = (f"rows[{row}], {quoted(model.features[at])}" for row, at in np.argwhere(mended != given))
    notes.add_first(_GLITCHES, cells, int(np.sum(mended != given)))
    result = _save(model, Rows(mended, answered, np.full(len(given), "")), output, force, notes.sentences())
    return result | {"integer_agreement": fidelity.agreement(model, given)}


def _split(
    rows: Rows, labels: Sequence[str], count: int, seed: int
) -> tuple[list[tuple[Rows, Rows]], list[str]]:
    """Pairs of training and tested rows, and notes on what the accuracy then means."""
    if not count:
        return [], []
    if len(rows.places()) == 1:
        note = (
            "The accuracy is on held-out rows of the same recordings. Another person or board will do worse: "
            "to measure that, give --group a column that tells them apart."
        )
        try:
            return [rows.hold_out(seed)], [note]
        except UserError:
            raise UserError(
                "There are too few different rows of each label to measure the accuracy.\n"
                "Add rows, give --group, or skip the measuring with --folds 0."
            ) from None
    splits = [(rows[~tested], rows[tested]) for tested in group_folds(rows, count, seed)]
    unseen = [np.setdiff1d(tested.labels, training.labels) for training, tested in splits]
    lonely = [labels[index] for index in np.unique(np.concatenate(unseen))]
    if len(lonely) == len(labels) or any(len(np.unique(training.labels)) < 2 for training, _ in splits):
        raise UserError(
            f"Too few groups have {listed(lonely)} to test on one group what was learned from others.\n"
            "Record each label in two groups or more, or leave out --group."
        )
    note = (
        f"Too few groups have {listed(lonely)}: with them left out it cannot be learned, and counts as wrong."
    )
    return splits, [note] * bool(lonely)


def _validate(
    splits: list[tuple[Rows, Rows]], labels: Sequence[str], fit: Callable[[Rows], Classifier]
) -> dict[str, Any]:
    if not splits:
        return {"accuracy": None, "integer_accuracy": None, "confusion": None, "by_group": {}}
    given = []
    for training, tested in splits:
        model = fit(training)
        given.append(np.array(list(map(labels.index, model.labels)))[fidelity.answers(model, tested.values)])
    floats, integers = np.concatenate(given).T
    truth, groups = (
        np.concatenate([getattr(each, key) for _, each in splits]) for key in ("labels", "groups")
    )
    confusion = np.zeros((len(labels), len(labels)), int)
    np.add.at(confusion, (truth, floats), 1)
    right = floats == truth
    places = Rows(np.empty((len(truth), 0)), truth, groups).places()
    return {
        "accuracy": float(right.mean()),
        "integer_accuracy": float(np.mean(integers == truth)),
        "confusion": confusion.tolist(),
        "by_group": {group: float(right[own].mean()) for group, own in places.items()},
    }


def _windowing(samples: Samples, length: int, hop: int) -> Windowing:
    ordinary = without_glitches(samples.rows.values, samples.rows.labels, SAMPLE_GAP)
    windowing = Windowing.fitting(tuple(samples.columns), length, hop, ordinary)
    samples.note_cells(SATURATED, windowing.saturated(samples.rows.values))
    return windowing


def _note_values(samples: Samples, model: Classifier, rows: Rows, learned: NDArray[np.float64]) -> None:
    glitches = without_glitches(rows.values, rows.labels) != rows.values
    change = _GLITCHES if learned is rows.values else _MOVED
    if model.window:
        counts = zip(model.features, glitches.sum(axis=0), strict=True)
        samples.notes.add(change, *(f"{quoted(name)} in {n:,} window(s)" for name, n in counts if n))
    else:
        samples.note_cells(change, glitches)
    unused = itertools.compress(model.features, fitting.constants(learned))
    samples.notes.add("The model ignores features that vary by no more than rounding", *map(quoted, unused))


def _values(rows: Any, model: Classifier) -> NDArray[np.float64]:
    if set(model.features) <= set(getattr(rows, "columns", ())):
        rows = rows[list(model.features)]
    try:
        values = np.asarray(rows, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if (
        values.shape[1:] != (len(model.features),)
        or not np.isfinite(values).all()
        or fitting.distinct(values) < fitting.FEWEST_ROWS
    ):
        raise UserError(
            f"`rows` is not {fitting.FEWEST_ROWS} or more different rows of {len(model.features)} finite "
            "numbers.\nPass what fit() was given."
        )
    return values


def _names(given: str | Sequence[str]) -> list[str]:
    return [name.strip() for name in (given.split(",") if isinstance(given, str) else given) if name.strip()]


def _check_options(window: int | None, hop: int | None, hidden: Sequence[int], folds: int, seed: int) -> None:
    check_range("--seed", seed, 0, defaults.MAX_SEED)
    if folds:
        check_range("--folds", folds, 2, 100)
    check_range("The number of layers in --hidden", len(hidden), 1, MAX_LAYERS)
    for size in hidden:
        check_range("--hidden", size, 1, MAX_HIDDEN)
    if window is not None:
        check_range("--window", window, 2, MAX_LENGTH)
    if hop is not None:
        if window is None:
            raise UserError("--hop is the step between windows of raw recordings.\nGive --window too.")
        check_range("--hop", hop, 1, MAX_LENGTH)


def _check_output(output: str | Path, force: bool) -> None:
    path = Path(output)
    if path.is_dir() or str(output).endswith(("/", os.sep)):
        raise UserError(f"{path} is a folder.\nGive -o the name of a file.")
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent}.\nMake it, or give -o another place.")
    if os.path.lexists(path) and not is_classifier(path):
        raise UserError(f"{path} exists and is no classifier, so it is left alone.\nGive -o another name.")
    if os.path.lexists(path) and not force:
        raise UserError(
            f"{path} exists already, and adapters may depend on it.\n"
            "Give -o another name, or add --force to replace it."
        )


def _check_shape(table: str | Path, features: int, labels: Sequence[str], column: str) -> None:
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise UserError(
            f"Column {quoted(column)} of {table} has {len(labels):,} label(s): {listed(labels)}.\n"
            f"A classifier needs 2 to {MAX_CLASSES}. Give --label the column that names each row's class."
        )
    if features > MAX_FEATURES or len(labels) * features**2 > _MAX_STATISTICS:
        most = min(MAX_FEATURES, int((_MAX_STATISTICS / len(labels)) ** 0.5))
        raise UserError(
            f"{table} gives {features:,} features, over the limit of {most}.\nLeave some out with --ignore."
        )


def _check_rows(table: str | Path, rows: Rows, labels: Sequence[str]) -> None:
    if absent := [labels[index] for index in np.setdiff1d(range(len(labels)), rows.labels)]:
        raise UserError(
            f"No recording of {listed(absent)} in {table} fills a window.\n"
            "Record for longer, remove those rows, or give a shorter --window."
        )
    if (count := fitting.distinct(rows.values)) < fitting.FEWEST_ROWS:
        raise UserError(
            f"{table} gives only {count} different row(s), which the model's file would give away.\n"
            f"Give at least {fitting.FEWEST_ROWS}."
        )


def _save(
    model: Classifier, rows: Rows | None, output: str | Path, force: bool, notes: list[str]
) -> dict[str, Any]:
    model = replace(model, name=Path(output).stem)
    if rows is not None:
        model, scarce = fitting.with_class_statistics(model, rows.values, rows.labels)
        if scarce:
            notes.append(
                f"Fewer than {fitting.FEWEST_ROWS} different rows have {listed(scarce)}. Class statistics "
                "would give them away, so the file has none, and tuning knows less well where each label "
                "lies."
            )
    quantise_classifier(model)  # refuses what no board could run
    _check_output(output, force)  # again, since training takes a while
    model.save(output)
    window = model.window
    return {
        "model": str(output),
        "sha256": model.sha256,
        "sizes": list(model.sizes),
        "features": list(model.features),
        "labels": list(model.labels),
        "window": window and {"channels": list(window.channels), "length": window.length, "hop": window.hop},
        "notes": notes,
    }
