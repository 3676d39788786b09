from pathlib import Path

import numpy as np

from espflock.bench.emulator import EmulatedModule

source = Path("example.py")
source.write_text("""
@micropython.viper
def total(values: ptr32, n: int) -> int:
    result = 0
    for i in range(n):
        result += values[i]
    return result
""")
module = EmulatedModule(source, "xtensawin")
values = np.arange(100, dtype=np.int32)
assert module.call("total", values, 100) == 4950
result, instructions = module.count("total", values, 100)
