"""Range-checked operand fields for the instruction encoders."""


def unsigned(value: int, bits: int, scale: int = 1) -> int:
    """The field that holds `value`, in units of `scale`."""
    if value % scale or not 0 <= value // scale < 1 << bits:
        raise ValueError(f"{value} does not fit {bits} unsigned bits in units of {scale}")
    return value // scale


def signed(value: int, bits: int) -> int:
    """The two's complement field that holds `value`."""
    if value != wrapped(value, bits):
        raise ValueError(f"{value} does not fit {bits} signed bits")
    return value % (1 << bits)


def wrapped(value: int, bits: int) -> int:
    """The low `bits` of `value`, read as a signed number."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
