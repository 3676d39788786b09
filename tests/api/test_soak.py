"""A long run, which takes minutes: `ESPFLOCK_TEST_FULL=1 ./test.sh -s -n0 tests/api/test_soak.py`."""

import gc
import json
import sys
from pathlib import Path

from espflock import api
from espflock.api import Where
from espflock.demo import SHIP_LOG
from espflock.progress import Observer

TOKENS = 100_000


class HostMemory(Observer):
    def __init__(self):
        self.done, self.blocks = 0, []

    def advance(self, count, loss=None):
        self.done += count if loss else 0
        if self.done > (len(self.blocks) + 1) * TOKENS // 10:
            gc.collect()
            self.blocks.append(sys.getallocatedblocks())


def test_memory_stays_flat_while_counters_wrap(full_size, micropython32, monkeypatch, tmp_path):
    """A virtual board's ticks wrap 3 s after it starts, and a connection's numbers after 65,535 frames."""
    monkeypatch.setenv("ESPFLOCK_MICROPYTHON", str(micropython32))
    host = HostMemory()
    result, reference = (
        api.train("fables-mini", SHIP_LOG, where=where, tokens=TOKENS, runs=tmp_path, observer=observer)
        for where, observer in ((Where("2xesp32"), host), (Where(reference=True), None))
    )
    assert (result["adapter_sha256"], result["recoveries"]) == (reference["adapter_sha256"], 0)
    assert len(result["boards"]) == 2 and all(board["tokens"] > 65_535 for board in result["boards"])

    samples = [json.loads(line) for line in Path(result["run"], "samples.jsonl").read_text().splitlines()]
    for board in result["boards"]:
        early, late = samples[0]["boards"][board["mac"]]["free"], board["free"]  # at the load and the end
        print(f"{board['mac']}: {early} bytes free early, {late} late")
        assert late > early - 3000  # connections and neighbours come after the load
    print(f"The host's blocks: {host.blocks}; {len(samples)} samples")
    assert host.blocks[-1] - host.blocks[1] < 500 + 20 * len(samples)
