"""More boards than ESP-NOW allows peers."""

from espflock import api
from espflock.api import Where
from tests.rig import boards_with
from tests.tiny import tiny_shape, write_tiny_model

BOARDS = "1xesp32,23xesp32-c3"
SHAPE = tiny_shape(hidden=64, layers=12, kv_heads=4, vocabulary=800)
# One of the 24 middle stages for each board. The planner would use fewer, with weights on their flash.
STAGES = [f"{kind}{layer}" for layer in range(12) for kind in ("attention", "feed-forward")]
SPLIT = ",".join(f"{board}={'head..' * (not board)}{stage}" for board, stage in enumerate(STAGES))


def test_24_boards_serve_one_model_through_one_relay_or_on_usb(tmp_path):
    model = write_tiny_model(tmp_path, SHAPE)

    def write(where):
        return api.generate(model, "once", where=where, tokens=8)

    expected = write(Where(reference=True))["tokens"]
    with boards_with(BOARDS) as boards:
        for ports in (boards.ports[:1], boards.ports):
            result = write(Where(ports=ports, split=SPLIT))
            assert result["tokens"] == expected
            assert {board["mac"] for board in result["boards"]} == {mac.hex(":") for mac in boards.macs}
            assert sum(board["relayed"] for board in result["boards"]) == 24 - len(ports)
            assert result["recoveries"] == 0
