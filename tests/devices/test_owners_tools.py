"""Unmodified mpremote and ampy, against `espflock sim` boards whose firmware is running."""

import hashlib
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from espflock.cluster.cluster import Cluster
from espflock.progress import Observer

BOARDS = "4xesp32,3xesp32-s3,2xesp32-c3,esp32-c6"  # all three kinds of console


def start_firmware(port):
    """Both tools leave a board at its prompt. Returns once the firmware has sent a heartbeat."""
    with Cluster([port], Observer()) as cluster:
        [gateway] = cluster.gateways.values()
        gateway.console.write(b"\r\x02\x04")
        while not gateway.mac:
            cluster.pump()
            assert cluster.now < 20_000, gateway.text


def commands(folder, rng):
    """Ten, each with what it must print."""
    data = rng.randbytes(100)
    (folder / "data").write_bytes(data)
    looks = [
        ("mpremote", "sha256sum :a", hashlib.sha256(data).hexdigest()),
        ("mpremote", "ls :lib", "flock/"),
        ("mpremote", "eval 6*7", "42"),
        ("mpremote", "cp :b from-mpremote", ""),
        ("ampy", "get a from-ampy", ""),
        ("ampy", "ls", "/main.py"),
        ("ampy", "mkdir made", ""),
    ]
    rng.shuffle(looks)
    return [("mpremote", "cp data :a", ""), ("ampy", "put data b", ""), *looks, ("ampy", "rm a", "")]


@pytest.mark.long
def test_a_hundred_mixed_commands_never_hang(tmp_path):
    def use(index, port):
        folder = tmp_path / str(index)
        folder.mkdir()
        tools = {"mpremote": ["mpremote", "connect", port], "ampy": ["ampy.cli", "-p", port]}
        script = commands(folder, random.Random(index))
        for tool, command, expected in script:
            start_firmware(port)
            arguments = [sys.executable, "-m", *tools[tool], *command.split()]
            done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0 and expected in done.stdout, (command, done.stdout, done.stderr)
        assert len({(folder / name).read_bytes() for name in ("data", "from-mpremote", "from-ampy")}) == 1
        return len(script)

    sim_command = [sys.executable, "-m", "espflock", "sim", BOARDS]
    with (
        subprocess.Popen(sim_command, stdout=subprocess.PIPE, text=True) as sim,
        ThreadPoolExecutor(10) as pool,
    ):
        try:
            ports = [sim.stdout.readline().strip() for _ in range(10)]
            assert sum(pool.map(use, range(10), ports)) == 100
        finally:
            sim.terminate()
