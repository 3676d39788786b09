"""What goes wrong on the radio and the wires."""

from dataclasses import dataclass, fields

from espflock.errors import UserError


@dataclass(frozen=True)
class Faults:
    """Each is the share of radio frames and of UART writes that it strikes."""

    loss: float = 0.0
    corrupt: float = 0.0  # one bit flips


def parse_faults(spec: str) -> Faults:
    """From text such as `loss=0.2,corrupt=0.02`. The last value of a repeated key holds."""
    kinds = [field.name for field in fields(Faults)]
    shares = {}
    for part in filter(str.strip, spec.split(",")):
        kind, _, value = (word.strip() for word in part.partition("="))
        if kind not in kinds:
            raise UserError(f"There is no fault {kind!r}. Choose from {', '.join(kinds)}, as in loss=0.2.")
        try:
            share = float(value)
        except ValueError:
            share = -1.0
        if not 0 <= share <= 1:
            raise UserError(f"The fault {kind} takes a share from 0 to 1, as in {kind}=0.2, not {value!r}.")
        shares[kind] = share
    return Faults(**shares)
