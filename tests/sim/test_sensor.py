import math
from pathlib import Path

import pytest

from espflock.errors import UserError
from espflock.sim.recordings import read_motion

DRIVER = Path(__file__).parents[2] / "examples" / "accelerometer" / "mpu6050.py"
SAMPLE = [0.5, -3.0, 1.0, 0.1, -0.2, 10.0]
PLAIN = "ax,ay,az,wx,wy,wz\n" + ",".join(map(str, SAMPLE)) + "\n"


@pytest.fixture
def read(tmp_path):
    def recording(text, **options):
        (tmp_path / "moves.csv").write_text(text)
        return read_motion(tmp_path / "moves.csv", **options)

    return recording


def test_the_sensor_answers_as_an_mpu6050_once_it_is_connected(bench, read):
    cluster, board = bench.repls("esp32-c3", files={"/mpu6050.py": DRIVER.read_bytes()})
    board.run("""
        import array, struct
        from machine import I2C, Pin, SoftI2C
        from mpu6050 import MPU6050
        bus = I2C(0, scl=Pin(7), sda=Pin(6))
        def counts(): return struct.unpack(">3h", bus.readfrom_mem(0x68, 0x3B, 6))
    """)
    assert board.value("bus.scan()") == []
    assert board.error("MPU6050(bus)") == "OSError: [Errno 19] ENODEV"
    assert board.error("I2C(1)") == "ValueError: I2C(1) doesn't exist"
    cluster.play(0, read(PLAIN.replace("-3.0", "-2.5")))
    assert board.value("bus.scan(), bus.readfrom_mem(0x68, 0x75, 1)") == ([0x68], b"\x68")
    assert board.error("bus.readfrom(0x69, 1)") == "OSError: [Errno 19] ENODEV"
    assert board.value("counts()") == (0, 0, 0)  # it sleeps
    assert board.value("bus.writeto(0x68, b'\\x6b\\x00'), counts()") == (2, (8192, -32768, 16384))
    cluster.play(0, read(PLAIN))
    assert board.value("MPU6050(SoftI2C(Pin(7), Pin(6))).read()") == pytest.approx(SAMPLE, abs=3e-4)
    board.run("words = array.array('H', [0, 0])\nbus.readfrom_mem_into(0x68, 0x3B, words)")
    assert board.value("list(words)") == [0x0008, 0x00D0]
    assert board.value("bus.writeto_mem(0x68, 0x6B, b'\\x80'), counts()") == (None, (0, 0, 0))


def test_recordings_are_read_as_people_save_them(read):
    plain = read("ax,ay,az,wx,wy,wz\n" + f"0,1,0,0,{math.pi},0\n" * 3)
    rows = "".join(f"{20 * row};0;9,80665;0;0;180;0\n" for row in range(3))
    saved = read("My walk\ntime (ms);AccX;AccY;AccZ;GyrX;GyrY;GyrZ\n" + rows, units=["m/s2", "deg/s"])
    assert (saved.data, saved.rate, plain.rate) == (plain.data, 50, 25)
    assert read("c,b,a\n3,2,1\n", channels="abc").data == read("x,y,z\n1,2,3\n").data


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("ax,ay,az\n0,0,9.8\n", {}, "at 9.8 g. Give --units m/s2"),
        (PLAIN.replace("10.0", "250"), {}, "Give --units deg/s"),
        (PLAIN.replace("-3.0", "oops"), {}, "row 2, column `ay`: `oops` is not a number"),
        ("ax,ay\n0,0\n", {}, "no column is named `az`"),
        ("left,right,up\n0,0,1\n", {}, "with --channels"),
        (PLAIN, {"units": ["furlongs"]}, "no unit `furlongs`"),
        ("time,x,y,z\n0,0,0,1\nn/a,0,0,1\n", {}, "with --rate"),
        (PLAIN, {"rate": 0}, "--rate is 0"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cure(read, text, options, message):
    with pytest.raises(UserError, match=message):
        read(text, **options)
