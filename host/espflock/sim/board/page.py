"""The page of espflock.sim.peripherals. Stand-ins map its arrays once, so that their use makes no garbage."""

import uctypes

from .outside import settings, shared

if False:
    from typing import Any

_descriptor, _size, _fields = settings.pop("page")
_address = shared(_descriptor, _size)
numbers: "Any" = uctypes.struct(
    _address, {name: uctypes.INT32 | offset for name, (offset, length, _) in _fields.items() if not length}
)


def array(name: str) -> "Any":
    offset, length, size = _fields[name]
    if length == size:
        return uctypes.bytearray_at(_address + offset, size)
    return uctypes.struct(_address + offset, {"value": (uctypes.ARRAY, uctypes.INT32 | length)}).value
