"""The tools that owners use, unmodified, against a board whose program is running."""

import hashlib
import subprocess
import sys

import pytest

BUSY = """
    import machine, select, sys
    poller = select.poll()
    poller.register(sys.stdin, select.POLLIN)
    while True:
        for _ in poller.ipoll(0):
            sys.stdin.buffer.read(1)
        machine.idle()
"""
DATA = bytes(range(256)) * 4


def run(folder, *command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("profile", ["esp32", "esp32-s3", "esp32-c3"])
def test_mpremote(bench, tmp_path, profile):
    [port] = bench.start(profile, main=BUSY).ports
    (tmp_path / "data").write_bytes(DATA)

    def mpremote(*command):
        return run(tmp_path, "mpremote", "connect", port, *command)

    mpremote(
        "mkdir", "lib", "+", "cp", "data", ":lib/data", "+", "soft-reset", "+", "cp", ":lib/data", "back"
    )
    assert (tmp_path / "back").read_bytes() == DATA
    mpremote("exec", "--no-follow", "import machine; machine.reset()")
    assert hashlib.sha256(DATA).hexdigest() in mpremote("sha256sum", ":lib/data", "+", "df")
    assert "1024" in mpremote("mount", ".", "exec", "print(len(open('data', 'rb').read()))")
    assert "main.py" in mpremote("rm", ":lib/data", "+", "ls", "+", "reset")


def test_ampy(bench, tmp_path):
    [port] = bench.start("esp32", main=BUSY).ports
    (tmp_path / "data").write_bytes(DATA)
    run(tmp_path, "ampy.cli", "-p", port, "put", "data")
    run(tmp_path, "ampy.cli", "-p", port, "get", "data", "back")
    assert (tmp_path / "back").read_bytes() == DATA
    assert run(tmp_path, "ampy.cli", "-p", port, "ls").split() == ["/boot.py", "/data", "/main.py"]
