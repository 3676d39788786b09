import os
import subprocess
from pathlib import Path

import pytest

import flockcore
from tests.flockcore import checks


@pytest.mark.parametrize("name", checks.CHECKS)
def test_on_cpython(name):
    getattr(checks, name)()


def test_on_micropython(micropython):
    environment = os.environ | {"MICROPYPATH": str(Path(flockcore.__file__).parents[1])}
    done = subprocess.run([micropython, checks.__file__], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == checks.CHECKS, done.stdout + done.stderr
