"""What a paced board charges itself, in the form that its side of the simulator reads."""

from espflock.devices import speeds
from espflock.devices.profiles import Profile
from espflock.models import kernel_costs

STEP_S = 1e-8  # a board counts its time in these

# The bytes of base weights that a kernel reads, in terms of its arguments.
_WEIGHT_BYTES = {"product": "len(w)", "transposed": "len(w)", "lookup": "i"}


def charges(profile: Profile) -> dict[str, int]:
    seconds = {
        "radio frame": speeds.RADIO_FRAME_S,
        "wire frame": speeds.WIRE_FRAME_S,
        "console line": speeds.WIRE_FRAME_S,
        "console character": speeds.console_reading_seconds(1, profile),
        "interrupt": speeds.INTERRUPT_S,
        "collected kB": speeds.collection_seconds(1024, profile),
        "walked kB": 1024 * speeds.HEAP_WALK_S_PER_BYTE,
        "flash read": speeds.FLASH_READ_S,
        "flash erase": speeds.FLASH_ERASE_S,
        "flash byte": 1 / speeds.FLASH_BYTES_PER_S,
    }
    return {name: round(value / STEP_S) for name, value in seconds.items()}


def meters(profile: Profile) -> dict[str, str]:
    """For each kernel, the source of a function that spends its time and then calls it."""
    # Imported late: plain boards start sooner without numpy.
    from espflock.devices.firmware import tier_of
    from espflock.models.cost import Work

    def steps(work: Work) -> int:
        return round(speeds.compute_seconds(work, profile) / STEP_S)

    sources = {}
    for name, formula in kernel_costs.formulas(profile.architecture, tier_of(profile)).items():
        parameters, _, instructions = formula.removeprefix("lambda ").partition(":")
        cost = f"(({instructions}) * {steps(Work(256, 0, 0))} >> 8) + {steps(Work(0, 1, 0))}"
        if name in _WEIGHT_BYTES:
            cost += f" + ({_WEIGHT_BYTES[name]} * {steps(Work(0, 0, 256))} >> 8)"
        sources[name] = f"def {name}({parameters}):\n spend({cost})\n return kernels[{name!r}]({parameters})"
    return sources
