import hashlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from espflock import api
from espflock.demo import FABLES_MINI, WATCH_EXERCISES
from espflock.errors import UserError
from espflock.models.classifier import fidelity, fitting
from espflock.models.classifier.fidelity import answers
from espflock.models.classifier.model import Classifier, is_classifier, quantise_classifier
from espflock.tasks.rows import rows_for

LABELS = ("01", "<b>[red]", "=cmd")
TABLE = ("pretrain", "t.csv", "--group", "who")
PRETRAIN = (*TABLE, "--hidden", 8, "--folds", 2)
UNTESTED = (*TABLE, "--hidden", 8, "--folds", 0)

pytestmark = pytest.mark.filterwarnings("ignore:Stochastic Optimizer")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "_STEPS", 300)
    targets = np.arange(120) // 10 % 3
    values = (np.random.default_rng(0).normal(size=(120, 3)) / 8 + np.eye(3)[targets]) * (1, 500, 0.01) + 1000
    write(values, [LABELS[index] for index in targets])
    return values, targets


def write(values, labels):
    lines = [f"s{n // 30},{label},{','.join(map(str, values[n]))}" for n, label in enumerate(labels)]
    names = ",".join("abcdefgh"[: values.shape[1]])
    Path("t.csv").write_text("\n".join([f"who,label,{names}", *lines]))


def test_a_model_is_validated_saved_and_the_same_for_a_seed(espflock, table):
    result = espflock(*PRETRAIN, "-o", "my model.v2", "--json").json
    assert result["accuracy"] > 0.9 and abs(result["integer_accuracy"] - result["accuracy"]) <= 0.01
    assert np.sum(result["confusion"], axis=1).tolist() == [40] * 3 and len(result["by_group"]) == 4
    model = Classifier.load("my model.v2")
    assert (model.labels, model.sizes, model.group_column) == (LABELS, (3, 8, 3), "who")
    assert np.mean(model.logits(table[0]).argmax(axis=1) == table[1]) > 0.9
    assert np.allclose(model.class_means[1], model.scaled(table[0][table[1] == 1]).mean(axis=0), atol=1e-5)
    shown = espflock(*PRETRAIN, "-o", "again").out
    assert all(label in shown for label in LABELS) and f"{result['accuracy']:.1%} in float" in shown
    other = espflock(*UNTESTED, "-o", "other", "--seed", 1, "--json").json
    assert Classifier.load("again").sha256 == result["sha256"] != other["sha256"]


def test_what_only_tells_groups_apart_earns_no_accuracy():
    """Every row has a near copy in its group, which a split by rows would profit from."""
    rng = np.random.default_rng(0)
    write(
        rng.normal(size=(60, 8)).repeat(2, axis=0) + rng.normal(size=(120, 8)) / 100,
        np.repeat(LABELS * 4, 10),
    )
    assert api.pretrain("t.csv", "m", group="who", folds=2)["accuracy"] < 0.5
    model = Classifier.load("m")
    rows = rows_for(model, "t.csv")
    assert (model.logits(rows.values).argmax(axis=1) == rows.labels).mean() > 0.9


def test_recordings_give_a_model_that_windows_them_again(espflock):
    result = espflock(*PRETRAIN, "-o", "m", "--window", 4, "--hop", 3, "--json").json
    model = Classifier.load("m")
    rows = rows_for(model, "t.csv", "who")
    assert result["rows"] == len(rows) == 12 * 3 and result["accuracy"] > 0.9
    assert (model.logits(rows.values).argmax(axis=1) == rows.labels).all()


def test_a_class_of_few_rows_is_not_given_away(table):
    write(table[0], [*(LABELS[index] for index in table[1][:-1]), "rare"])
    result = api.pretrain("t.csv", "m", ignore="who", folds=0)
    model = Classifier.load("m")
    assert model.class_means is None and model.class_covariances is None and "`rare`" in result["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("-o", "t.csv", "--force"), "left alone"),
        (("-o", "gone/m"), "no folder"),
        (("-o", "m", "--ignore", "d"), "no column is named `d`"),
        (("-o", "m", "--ignore", "a,b", "--ignore", "C"), "no column left"),
        (("-o", "m", "--label", "who"), "both `who`"),
        (("-o", "m", "--label", "file", "--ignore", "label"), "has 1 label"),
        (("-o", "m", "--hop", 2), "Give --window"),
        (("-o", "m", "--window", 11), "the longest has 10"),
        (("-o", "m", "--hidden", "8,0"), "--hidden is 0"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(espflock, arguments, message):
    before = Path("t.csv").read_bytes()
    outcome = espflock(*TABLE, *arguments)
    assert outcome.code == 2 and message in outcome.err
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_a_model_is_replaced_only_by_force_and_never_by_an_interrupted_one(espflock, monkeypatch):
    quick = (*UNTESTED, "-o", "m", "--json")
    espflock(*quick)
    assert "--force" in espflock(*quick).err
    second = espflock(*quick, "--seed", 1, "--force").json["sha256"]

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sklearn.neural_network.MLPClassifier._update_no_improvement_count", interrupt)
    assert espflock(*quick, "--force").code == 130 and Classifier.load("m").sha256 == second


def test_a_damaged_file_is_refused():
    api.pretrain("t.csv", "m", ignore="who", folds=0)
    whole = Path("m").read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b"=cmd", b"=cmX")):
        Path("m").write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            Classifier.load("m")
    assert is_classifier("m") and not any(map(is_classifier, (FABLES_MINI, "t.csv", ".", "gone")))


def test_the_watch_exercises_are_refused_until_their_bookkeeping_is_ignored(espflock):
    assert (
        "--ignore window,side" in espflock("pretrain", WATCH_EXERCISES, "--group", "subject", "-o", "m").err
    )
    result = api.pretrain(WATCH_EXERCISES, "m", group="subject", ignore="window,side", folds=0)
    assert (result["rows"], result["groups"], result["sizes"]) == (4677, 10, [24, 32, 7])


def network(**options):
    from sklearn.neural_network import MLPClassifier

    return MLPClassifier((6, 5), max_iter=30, learning_rate_init=0.03, random_state=0, **options)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "scalers", ["", "StandardScaler", "RobustScaler MinMaxScaler", "MinMaxScaler MaxAbsScaler"]
)
def test_an_imported_model_gives_the_probabilities_of_scikit_learn(table, scalers, classes):
    from sklearn import pipeline, preprocessing

    values = table[0] if scalers else (table[0] - 1000) / (1, 100, 1)
    steps = [getattr(preprocessing, name)() for name in scalers.split()]
    estimator = pipeline.make_pipeline(*steps, network()) if steps else network()
    estimator.fit(values, np.array(LABELS)[table[1] % classes])
    for rows in (None, values) if scalers else (values,):
        result = api.import_classifier(estimator, "m", rows=rows, force=True)
        model = Classifier.load("m")
        shares = np.exp(model.logits(values))
        assert np.allclose(
            shares / shares.sum(axis=1, keepdims=True), estimator.predict_proba(values), atol=1e-4
        )
        assert model.labels == LABELS[:classes]
    assert result["integer_agreement"] > 0.98


def test_what_a_board_cannot_compute_is_refused_by_name(table):
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline

    values, targets = table
    for estimator, message in (
        (network(activation="tanh").fit(values, targets), "activation is tanh"),
        (make_pipeline(PCA(), network()).fit(values, targets), "pipeline's PCA"),
        (network().fit(values, np.eye(3)[targets]), "several labels a row"),
        (network().fit(values, targets), "rows=X"),
        (network(), "not fitted"),
        (PCA(), "A PCA cannot"),
    ):
        with pytest.raises(UserError, match=message):
            api.import_classifier(estimator, "m")
    assert not Path("m").exists()


def test_an_imported_model_with_outlying_units_is_balanced(table):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    fitted = make_pipeline(StandardScaler(), network()).fit(*table)
    gains = np.array([3000, 1, 0.001, 1, 0.001, 1])  # which leave the float model as it is
    fitted[-1].coefs_[0] *= gains
    fitted[-1].intercepts_[0] *= gains
    fitted[-1].coefs_[1] /= gains[:, None]
    for rows in (None, table[0]):
        api.import_classifier(fitted, "m", rows=rows, force=True)
        answered = answers(Classifier.load("m"), table[0])
        assert (answered == fitted.predict(table[0])[:, None]).mean() > 0.99


def test_a_glitch_in_the_rows_of_an_import_sets_no_scale(table):
    values = (table[0] - 1000) / (1, 500, 0.01)
    fitted = network().fit(values, table[1])
    values[7] = -99999
    result = api.import_classifier(fitted, "m", rows=values)
    assert result["integer_agreement"] > 0.98 and "rows[7], `x0`" in result["notes"][0]


def test_a_scaler_that_a_glitch_has_set_is_refused_without_rows(table):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    fitted = make_pipeline(StandardScaler(), network()).fit(*table)
    fitted[0].scale_ *= 2000
    fitted[-1].coefs_[0] *= 2000
    with pytest.raises(UserError, match="rows=X"):
        api.import_classifier(fitted, "m")
    assert api.import_classifier(fitted, "m", rows=table[0])["integer_agreement"] > 0.98


@pytest.mark.parametrize("with_rows", [True, False])
def test_an_import_that_integers_would_ruin_is_refused(table, with_rows):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    values = table[0] + 1e11
    fitted = make_pipeline(StandardScaler(), network()).fit(values, table[1])
    with pytest.raises(UserError, match=r"(?s)agrees with the float model on .*Subtract its usual value"):
        api.import_classifier(fitted, "m", rows=values if with_rows else None)
    assert not Path("m").exists()


def test_a_released_model_keeps_its_bits_and_is_called_poor_in_integers():
    """The release 0.1.0 made it of this table, and gave these hashes."""
    samples = Path(__file__).parents[1] / "data" / "samples"
    model = Classifier.load(samples / "constant-with-rounding.safetensors")
    quantised = quantise_classifier(model)
    parts = [
        *(stage.blob() for stage in quantised.stages),
        quantised.source.stand_ins_blob(),
        repr(quantised.source.scaling).encode(),
    ]
    assert model.sha256[:16] == "ccea48cad540d89c"
    assert hashlib.sha256(b"".join(parts)).hexdigest()[:16] == "465603541f30d5cd"
    observer = Mock()
    rows_for(model, samples / "constant-with-rounding.csv", "subject", observer)
    assert "but on 33.3% in a board's integers" in observer.note.call_args.args[0]
    assert "in a board's integers" in fidelity.shortfall(model, fidelity.probes(model))
