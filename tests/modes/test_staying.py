"""Stages stay on the boards that have them."""

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.locations import state_dir
from tests.rig import Uploads, boards_with

NEARLY_AS_QUICK = "0=head..attention1,1=feed-forward1..attention3,2=feed-forward3..feed-forward4"
ADAPTER_BYTES = 40_000  # at most, where the model has 270,000


def test_a_run_with_another_rank_and_order_of_boards_sends_no_stage_again(tmp_path):
    def train(ports, split=None, rank=1):
        where, uploads = Where(ports=ports, split=split), Uploads()
        options = {"tokens": 16, "context": 16, "rank": rank, "runs": tmp_path, "val": val}
        plan = api.train("fables", SHIP_LOG, where=where, observer=uploads, **options)["plan"]
        return uploads.total, {shard["mac"]: shard["stages"] for shard in plan["shards"]}

    (val := tmp_path / "val.txt").write_text("The ship sailed.")
    with boards_with("3xesp32-c6") as boards:
        ports = boards.ports
        sent, first = train(ports, NEARLY_AS_QUICK)
        assert sent > 5 * ADAPTER_BYTES
        sent, later = train(ports[::-1], rank=2)
        assert 0 < sent < ADAPTER_BYTES and later == first
        for note in (state_dir() / "placements").iterdir():
            note.write_text('{"version": 1, "parts": [{"stages": 3}]}')
        assert train(ports)[1] != first  # so it was not the planner's own choice
