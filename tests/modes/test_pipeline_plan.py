import re

import pytest

from espflock import api, defaults
from espflock.cli.output import estimate_text
from espflock.cluster.links import Radio
from espflock.cluster.planner import Offer
from espflock.devices.profiles import parse_boards
from espflock.models.catalog import open_checkpoint
from espflock.models.cost import Workload
from espflock.models.quantise import outline
from espflock.modes import pipeline_plan
from espflock.modes.interface import Job
from espflock.modes.pipeline_plan import offer_of


def shards(boards, **options):
    return api.plan("fables", boards, **options)["shards"]


def test_one_board_has_a_speedup_of_one():
    assert api.plan("fables", "esp32-s3-psram")["estimate"]["speedup"] == pytest.approx(1)


def test_more_boards_train_faster_but_never_by_their_number():
    speedups = [api.plan("fables", f"{count}xesp32-s3-psram")["estimate"]["speedup"] for count in (2, 3, 6)]
    assert 1 < speedups[0] < 2 and speedups[0] < speedups[1] < 3 and speedups[1] < speedups[2] < 6


def test_a_speedup_is_against_the_plan_that_one_board_would_get():
    one, six = (api.plan("fables", f"{n}xesp32-s3-psram", link="uart")["estimate"] for n in (1, 6))
    assert six["speedup"] == pytest.approx(six["tokens_per_s"] / one["tokens_per_s"], rel=0.02)


def test_the_usual_batch_is_assumed_and_its_windows_overlap():
    usual, single = api.plan("fables", "6xesp32-s3-psram"), api.plan("fables", "6xesp32-s3-psram", batch=1)
    assert usual["batch"] == defaults.TEXT_IN_BATCHES["batch"]
    assert (usual["workload"]["streams"], single["workload"]["streams"]) == (usual["batch"], 1)
    assert usual["estimate"]["speedup"] > single["estimate"]["speedup"]


def test_a_faster_board_takes_more():
    sizes = {shard["profile"]: len(shard["stages"]) for shard in shards("esp32-psram,esp32-s3-psram")}
    assert sizes["esp32-s3-psram"] > sizes["esp32-psram"]


@pytest.mark.parametrize("options", [{}, {key: defaults.PAIRS[key] for key in ("rank", "targets", "batch")}])
@pytest.mark.parametrize(("model", "boards"), [("fables-mini", "2xesp32"), ("fables", "6xesp32-s3")])
def test_the_small_clusters_train_with_a_margin(model, boards, options):
    planned = api.plan(model, boards, **options)["shards"]
    assert planned and all(shard["bytes"] <= 0.92 * shard["capacity"] for shard in planned)


def test_octal_psram_is_clearly_quicker_than_quad():
    octal, quad = (
        api.plan("fables", name, training=False)["estimate"]["tokens_per_s"]
        for name in ("esp32-s3-psram", "esp32-s3-psram-quad")
    )
    assert octal > 1.3 * quad


def test_one_stream_uses_no_more_boards_than_it_needs():
    assert len(shards("6xesp32-s3-psram", training=False)) == 1


@pytest.mark.parametrize("boards", ["6xesp32-s3-psram", "6xesp32-s3"])
def test_at_the_default_radio_rate_one_board_is_said_to_beat_six(boards):
    slow = estimate_text(api.plan("fables", boards, radio_rate="1M"))
    assert re.search("One board .* is faster than [3-6].* the radio at its default rate", slow)
    fast = api.plan("fables", boards)
    assert "default rate" not in estimate_text(fast)
    assert ("is faster than" in estimate_text(fast)) == (fast["estimate"]["speedup"] < 1)


def estimate_for(offers, window=None):
    job = Job(outline("fables", open_checkpoint("fables").shape), Workload.for_training(64, 2), window)
    return pipeline_plan.plan(job, offers, Radio([offer.profile for offer in offers])).estimate


def test_a_board_keeps_a_windows_vectors_if_it_has_psram_and_they_fit():
    job = Job(outline("fables", open_checkpoint("fables").shape), Workload.for_training(64, 2))
    psram, plain = parse_boards("esp32-s3-psram,esp32-s3")

    def planned(profile, capacity):
        return pipeline_plan.plan(job, [Offer(profile, capacity)], Radio([profile]))

    roomy, tight, without = planned(psram, 4_000_000), planned(psram, 900_000), planned(plain, 4_000_000)
    assert [plan.shards[0].keeps for plan in (roomy, tight, without)] == [True, False, False]
    assert not planned(psram, int(1.1 * roomy.shards[0].heap_bytes)).shards[0].keeps  # it would not load
    assert tight.fits and roomy.rate > 1.2 * tight.rate


def test_short_windows_gain_less_from_more_boards():
    profiles = parse_boards("6xesp32-s3-psram")
    offers = [offer_of(profile, wired=False) for profile in profiles]
    short, full = (estimate_for(offers, window).speedup for window in (8, 64))
    assert short < 0.8 * full


def test_a_board_that_fell_back_to_viper_is_planned_as_such():
    [profile] = parse_boards("esp32-s3-psram")
    viper, best = (estimate_for([Offer(profile, 10**7, tier=tier)]) for tier in ("viper", None))
    assert viper.tokens_per_s < best.tokens_per_s
