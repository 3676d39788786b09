import pytest

from espflock import api
from espflock.cluster.links import Radio
from espflock.cluster.planner import Offer
from espflock.devices.profiles import profile
from espflock.errors import UserError
from espflock.models.catalog import open_checkpoint
from espflock.models.cost import Workload
from espflock.models.quantise import outline
from espflock.modes.interface import Job
from espflock.modes.pipeline_plan import offer_of, plan_by_hand
from espflock.units import size_text

ROOMY = "3xesp32-s3-psram"


def placed(plan):
    return [(shard["board"], shard["stages"]) for shard in plan["shards"]]


@pytest.mark.parametrize("boards", ["6xesp32-s3", "esp32-s3-psram", "esp32-c3,2xesp32-c6,2xesp32-s3"])
def test_a_plans_own_split_gives_that_plan(boards):
    planned = api.plan("fables", boards)
    again = api.plan("fables", boards, split=planned["split"])
    assert again["shards"] == planned["shards"] and again["by_hand"] and not planned["by_hand"]


@pytest.mark.parametrize(
    "split", ["0=attention0, 2=feed-forward0..embedding", "2=Head,embedding,feed_forward 0,0=attention 0"]
)
def test_the_lead_comes_first_however_it_is_written(split):
    plan = api.plan("fables-mini", ROOMY, split=split)
    assert placed(plan) == [(2, ["feed-forward 0", "head", "embedding"]), (0, ["attention 0"])]
    assert plan["left_out"] == [1]


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        ("", "cannot be read"),
        ("head..embedding", "cannot be read"),
        ("0=all,", "cannot be read"),
        ("0=all,=head", "cannot be read"),
        ("0=all,1=attention1", "places attention1 more than once"),
        ("0=head..attention4", "leaves out feed-forward4"),
        ("0=embedding..attention2,1=feed-forward2..head", "parts the head from the embedding"),
        (
            "0=head..embedding,attention1,1=attention0..feed-forward0,2=feed-forward1..feed-forward4",
            "2 separate",
        ),
        ("0=head..attention5", "names the stage 'attention5'"),
        ("3=all", "board 3, which is not here. .* from 0 to 2"),
        ("left=all", "No board has the name 'left'"),
        ("34:85:18:0a:0b:0c=all", "go by number"),
    ],
)
def test_a_split_that_breaks_a_rule_is_refused_with_the_cause(split, cause):
    with pytest.raises(UserError, match=cause):
        api.plan("fables", ROOMY, split=split)


def test_a_split_that_does_not_fit_is_refused_with_figures():
    split = "0=head..attention0,1=feed-forward0..feed-forward4"
    with pytest.raises(UserError) as refusal:
        api.plan("fables", "esp32-s3-psram,esp32-c3", split=split, training=False)
    needs = api.plan("fables", ROOMY, split=split, training=False)["shards"][1]["bytes"]
    offer = offer_of(profile("esp32-c3"), wired=False)
    [line] = [line for line in str(refusal.value).splitlines() if line.startswith("Board")]
    assert line.startswith(f"Board 1 (feed-forward 0 to feed-forward 4) needs {size_text(needs)}")
    assert f"room for {size_text(offer.room)} of its capacity of {size_text(offer.capacity)}" in line


def test_a_split_must_fit_the_flash_too():
    offer = Offer(profile("esp32-s3-psram"), 10**7, filesystem=300_000)
    job = Job(outline("fables", open_checkpoint("fables").shape), Workload(16, 1, 1, 0, False))
    with pytest.raises(UserError, match=f"of {size_text(offer.flash)} of flash"):
        plan_by_hand(job, {"0": (11, *range(11))}, ["0"], [offer], Radio([offer.profile]))


def test_work_that_cannot_use_a_split_refuses_it(tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(f"The fox ran {n} miles.\n" for n in range(200)))
    where = api.Where(ports=["/no/such/port"], split="0=all")
    for cause, work in {
        "tensor mode": lambda: api.plan("fables", ROOMY, split="0=all", mode="tensor"),
        "Add --boards": lambda: api.plan("fables", split="0=all"),
        "speculative mode": lambda: api.generate("fables-mini", where=where, mode="speculative"),
        "holds the whole model": lambda: api.federate("fables-mini", text, where=where),
        "--reference uses none": lambda: api.Where(reference=True, split="0=all"),
    }.items():
        with pytest.raises(UserError, match=cause):
            work()
