import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import serial

from espflock.errors import RunError, UserError
from espflock.sim.faults import Quirks
from espflock.sim.hardware import mac_address

TOOL = """
import time
from espflock.devices.profiles import parse_boards
from espflock.sim.cluster import VirtualCluster
with VirtualCluster(parse_boards("2xesp32"), [{"/main.py": b"while True: pass"}] * 2) as cluster:
    try:
        print("ready", flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        print([board.resets for board in cluster.statistics()], flush=True)
        raise
"""


def processes():
    """The parent of each live process."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    return {
        int(pid): int(parent) for pid, parent, state in map(str.split, table.splitlines()) if state[0] != "Z"
    }


def children(pid):
    return [child for child, parent in processes().items() if parent == pid]


@pytest.fixture
def tool(tmp_path):
    """A command whose boards spin, with its temporary files in tmp_path."""
    with subprocess.Popen(
        [sys.executable, "-c", TOOL],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            [process.pool] = children(process.pid)
            process.boards = children(process.pool)
            assert len(process.boards) == 2 and list(tmp_path.iterdir())
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_the_tool(bench64, tool, tmp_path, ending):
    os.killpg(tool.pid, ending)  # as a terminal does
    if ending == signal.SIGINT:
        assert tool.stdout.readline() == "[(), ()]\n"
    bench64.until(lambda: not {tool.pool, *tool.boards} & processes().keys())
    assert list(tmp_path.iterdir()) == []


def test_boards_are_outside_the_terminals_process_group(tool):
    assert tool.pid not in {os.getpgid(pid) for pid in (tool.pool, *tool.boards)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_boards_die_with_a_killed_supervisor(bench64, tool, tmp_path):
    os.kill(tool.pool, signal.SIGKILL)
    bench64.until(lambda: not set(tool.boards) & processes().keys())
    tool.send_signal(signal.SIGINT)
    tool.wait()
    assert list(tmp_path.iterdir()) == []


def test_leaving_the_context_ends_the_boards(bench64):
    cluster = bench64.start(main="while True: pass")
    before = len(children(os.getpid()))
    cluster.__exit__()
    assert len(children(os.getpid())) == before - 1
    with pytest.raises(RunError, match="stopped"):
        cluster.statistics()


def test_macs_depend_on_index_and_seed(bench):
    cluster, first, second = bench.repls("2xesp32", seed=5)
    assert cluster.macs == [mac_address(0, 5), mac_address(1, 5)]
    assert [board.value("__import__('machine').unique_id()") for board in (first, second)] == cluster.macs
    assert len({mac_address(index, seed) for index in range(32) for seed in range(8)}) == 256


def test_files_are_on_the_flash_and_survive_a_power_cut(bench):
    data = bytes(range(256)) * 40
    cluster, board = bench.repls("esp32", files={"/lib/a/b.bin": data, "/lib/empty": b""})
    board.run("import os\nwith open('note', 'w') as f: f.write('kept')")
    cluster.reset(0, "power")
    board.transport.enter_raw_repl()
    board.run("import os")
    assert board.value("open('/lib/a/b.bin', 'rb').read()") == data
    assert board.value("open('note').read(), sorted(os.listdir())") == ("kept", ["boot.py", "lib", "note"])
    assert board.value("os.statvfs('/')[0] * os.statvfs('/')[2]") == 2 * 1024 * 1024


def test_files_that_do_not_fit_are_refused(bench64):
    with pytest.raises(UserError, match="flash of board 0"):
        bench64.start("esp32", files={"/large": bytes(3_000_000)})


@pytest.mark.parametrize(
    "options",
    [{"wiring": [(0, 4, 2, 5)]}, {"wiring": [(0, 4, 1, 5), (0, 6, 1, 5)]}, {"quirks": {2: Quirks()}}],
)
def test_an_impossible_bench_is_refused(bench64, options):
    with pytest.raises(UserError):
        bench64.start("2xesp32-s3", **options)


def test_a_killed_board_is_silent(bench64):
    cluster, board = bench64.repls()
    board.serial.read_until(b">")
    cluster.kill(0)
    board.serial.timeout = 0.3
    board.serial.write(b"\x01")
    assert board.serial.read(1) == b""


@pytest.mark.parametrize("keeps_power", [False, True])
def test_an_unplugged_port_returns_under_another_name(bench64, keeps_power):
    cluster, board = bench64.repls()
    [name] = cluster.ports
    board.run("kept = 1")
    cluster.unplug(0, keeps_power=keeps_power)
    assert not Path(name).exists() and cluster.ports == [""]
    with pytest.raises(serial.SerialException):
        board.serial.read(1)
    board.serial.close()
    assert cluster.plug(0) != name
    assert bench64.connect(cluster.ports[0]).value("'kept' in dir()") == keeps_power


def test_a_port_can_move_at_a_hard_reset(bench64):
    cluster, board = bench64.repls(quirks={0: Quirks(port_moves_on_reset=True)})
    before = cluster.ports
    board.transport.exec_raw_no_follow("import machine, time; time.sleep_ms(50); machine.reset()")
    bench64.until(lambda: cluster.ports != before)
    assert bench64.connect(cluster.ports[0]).value("6 * 7") == 42
