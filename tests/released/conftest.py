import shutil

import pytest

from tests.released.release import FIXTURES


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, own_state):
    """Each test works in a copy of the release's folder, on a PC with the release's records."""
    monkeypatch.delenv("ESPFLOCK_HOME", raising=False)
    shutil.copytree(
        FIXTURES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("boards", "programs")
    )
    for record in tmp_path.rglob("*.json"):
        record.write_text(record.read_text().replace("/PROJECT", tmp_path.as_posix()))
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    return tmp_path
