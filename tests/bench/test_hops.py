import json
import shutil

import pytest

from espflock import cli
from espflock.bench import hops


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_a_hop_by_radio_counts_more_than_one_on_wires(monkeypatch, capsys):
    monkeypatch.setattr(hops, "_CASES", {"token": (1, False)})
    monkeypatch.setattr(hops, "_HOPS", 20)
    assert cli.main(["bench", "hops", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["wires"]["token"] < result["radio"]["token"]
    cli.bench._print_hops(result)
    assert f"{result['radio']['token']:,}" in capsys.readouterr().out
