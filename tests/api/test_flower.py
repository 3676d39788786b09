"""The example app, with a real SuperLink and two SuperNodes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from espflock import api
from espflock.api import Where
from espflock.training.sensors_demo import prepare_watch_exercises
from tests.rig import until

pytest.importorskip("flwr")

APP = Path(__file__).parents[2] / "examples" / "flower"
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "NO_PROXY": "127.0.0.1",
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def serving(command, log, environment):
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        ) as process,
    ):
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text()[-3000:])


@pytest.mark.long
def test_two_pcs_with_boards_train_one_adapter(tmp_path, micropython64):
    files = prepare_watch_exercises(tmp_path, ("1", "2"), 0)
    header, *rows = files["data"].read_text().splitlines()
    (tmp_path / "val.csv").write_text("\n".join(files["val"].read_text().splitlines()[::10]))
    link, *ports = free_ports(3)
    (home := tmp_path / "flower").mkdir()
    (home / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{link}"\ninsecure = true\n')
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | OFFLINE | {"FLWR_HOME": str(home), "PATH": path}
    with contextlib.ExitStack() as stack:
        command = ["flower-superlink", "--insecure", "--host=127.0.0.1", f"--port={link}"]
        stack.enter_context(serving(command, tmp_path / "link.log", environment))
        until(lambda: listens(link))
        for number, port in enumerate(ports):
            (table := tmp_path / f"{number}.csv").write_text("\n".join([header, *rows[140 * number :][:140]]))
            boards = stack.enter_context(api.virtual_boards("esp32-s3"))
            node = {"model": files["model"], "data": table, "val": tmp_path / "val.csv", "group": "subject"}
            config = " ".join(
                f'{key}="{value}"' for key, value in (node | {"ports": boards.ports[0]}).items()
            )
            command = ["flower-supernode", "--insecure", f"--superlink=127.0.0.1:{link}", f"--port={port}"]
            stack.enter_context(
                serving([*command, "--node-config", config], tmp_path / f"{number}.log", environment)
            )
        config = f'model="{files["model"]}" output="{tmp_path / "adapter"}" pcs=2 rounds=1 local-rounds=3'
        command = ["flwr", "run", APP, "here", "--stream", "--run-config", config]
        said = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        assert boards.statistics()[0].console_bytes_in > 5000
    print(said.stdout, said.stderr)
    (summary,) = (json.loads(line) for line in said.stdout.splitlines() if line.startswith('{"adapter"'))
    assert said.stdout.count("Received 2 results and 0 failures") == 2
    scored = api.evaluate(
        files["model"], tmp_path / "val.csv", where=Where(reference=True), adapter=summary["adapter"]
    )
    assert scored["accuracy"] == pytest.approx(summary["accuracy_after"])
    assert summary["accuracy_after"] > summary["accuracy_before"] + 0.05
