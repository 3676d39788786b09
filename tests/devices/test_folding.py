import re

from espflock.devices.folding import folded, numbers_in
from espflock.devices.renaming import replacements

FRAMES = "from flockcore import const\nACK = 4\nHOST = const(8)\nMARK = 'é'\nfirst, second = 'é', ACK"
NUMBERS = {"flockcore.frames": numbers_in(FRAMES)}


def test_a_module_loses_its_numbers_and_keeps_the_rest_as_it_is_written():
    assert folded("flockcore.frames", FRAMES, NUMBERS) == "\n\n\nMARK = 'é'\nfirst, second = 'é', 4"


def test_another_module_gets_their_values_and_imports_only_what_is_left():
    imports = "from flockcore import frames\nfrom flockcore.frames import (\n HOST,\n MARK,\n)\n"
    source = folded("flock.node", imports + "f(frames.ACK, HOST, MARK, other.ACK)", NUMBERS)
    assert source == "\nfrom flockcore.frames import MARK\nf(4, 8, MARK, other.ACK)"


def test_the_reading_of_a_field_is_written_out_unless_an_argument_has_a_cost():
    imports = "from flockcore import frames\nfrom flockcore.messages import word\n"
    source = folded("flock.node", imports + "x = word(data, frames.ACK + at) * 2, word(f(), 0)", NUMBERS)
    assert source.count("word(") == 1
    names = {"data": bytes(range(9)), "at": 1, "f": lambda: b"ab"}
    exec(source, names)
    assert names["x"] == (0x0605 * 2, 0x6261)


def test_only_variables_that_nothing_else_can_name_are_renamed():
    source = """
import sys
class Box:
    def open(self, driver):
        self.inner = self.common = self.modules = self.stats = self.rxbuf = self.asked = self.box = EPERM
        return sys.modules, driver.stats(rxbuf=1), getattr(self, "asked")
"""
    texts = {"flock.box": source, "flock.user": "box.common", "flock.public": "LIMIT = 3"}
    names = {module: set(re.findall(r"\w+", text)) for module, text in texts.items()}
    assert replacements(texts, names, ["flock.public"]).keys() == {"inner"}
