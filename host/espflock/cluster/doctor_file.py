"""The file that `doctor --full` writes for a report of a problem.

It is built from an allow-list: numbers, and words of a fixed form. It holds no sentence, port or name.
"""

import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from espflock.cluster.board import RESET_CURES
from espflock.cluster.measurements import WORKS
from espflock.devices.firmware import TIERS
from espflock.errors import UserError
from espflock.models.kernel_costs import formulas

_FORMAT = {"format": "espflock-doctor", "version": 1}


def _numbers(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, _NUMBER)


# Each pattern must match the start of a value, and only what it matches is kept.
_NUMBER = "(?!)"
_OURS = ".*"  # a word that the PC chose from a fixed set
_MAC = "[0-9a-f]{2}(:[0-9a-f]{2}){5}$"
_SUBJECT = f"{_MAC}|(boards|links|PC)$"
_RELEASE = r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}"
_FIRMWARE = "[0-9a-f]{12}$"
_KERNELS = [f"({'|'.join(formulas('xtensawin', 'viper'))})$"]
_ALLOWED: dict[str, Any] = {
    "verdict": _OURS,
    "source": _OURS,
    **_numbers("ok", "stored"),
    "pc": {
        "espflock": _RELEASE,
        "firmware": _FIRMWARE,
        "python": _RELEASE,
        "system": f"(Linux|Darwin|Windows)( {_RELEASE}| [0-9]{{1,4}})?",
    },
    "boards": [
        {
            "mac": _MAC,
            **dict.fromkeys(("chip", "profile", "source"), _OURS),
            "micropython": _RELEASE,
            "firmware": _FIRMWARE,
            "link": "(espnow|uart)$",
            "reset": f"({'|'.join(RESET_CURES)})$",
            "tier": f"({'|'.join(TIERS)})$",
            "failed_kernels": _KERNELS,
            **_numbers("capacity", "estimated_capacity", "filesystem", "power_dbm", "relayed", "boots"),
            **_numbers("macs_per_s", "slowness"),
            "timings": dict.fromkeys(WORKS, _numbers("seconds", "estimated_seconds", "slowness")),
        }
    ],
    "links": [
        {"from": _MAC, "to": _MAC, "source": _OURS, **_numbers("sent", "arrived", "loss", "round_trip_ms")}
    ],
    "findings": [{"level": _OURS, "code": _OURS, "subject": _SUBJECT}],
    "checks": [
        {
            "name": _OURS,
            "subject": _SUBJECT,
            "status": _OURS,
            "figures": {
                "to": _MAC,
                "failed_kernels": _KERNELS,
                **dict.fromkeys(("adapter_sha256", "reference_sha256"), _OURS),
                **_numbers("sent", "arrived", "boards", "tokens_per_s", "estimated_tokens_per_s"),
            },
        }
    ],
}


def _kept(value: Any, allowed: Any) -> Any:
    if isinstance(allowed, dict) and isinstance(value, dict):
        return {key: _kept(value[key], allowed[key]) for key in allowed if key in value}
    if isinstance(allowed, list) and isinstance(value, list):
        return [_kept(each, allowed[0]) for each in value]
    if isinstance(allowed, str) and isinstance(value, str):
        return match[0] if (match := re.match(allowed, value)) else None
    return value if allowed == _NUMBER and isinstance(value, int | float) else None


@contextlib.contextmanager
def reserved(output: str | Path | None) -> Iterator[Callable[[dict[str, Any]], str]]:
    """Makes a new file before the checks begin. Gives what writes a result into it, and tells its path."""
    file = _create(output)

    def write(result: dict[str, Any]) -> str:
        file.write(json.dumps(_FORMAT | _kept(result, _ALLOWED), indent=2) + "\n")
        return str(file.name)

    try:
        with file:
            yield write
    except BaseException:
        Path(file.name).unlink(missing_ok=True)
        raise


def _create(output: str | Path | None) -> TextIO:
    stem = time.strftime("espflock-doctor-%Y%m%d-%H%M%S")
    numbered = itertools.chain([f"{stem}.json"], (f"{stem}-{number}.json" for number in itertools.count(2)))
    for path in numbered if output is None else [str(output)]:
        try:
            return open(path, "x", encoding="utf-8")
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Give another --output.") from error
    raise UserError(f"{output} exists, and is never replaced. Give another --output.")
