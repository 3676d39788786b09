import pytest
from esptool.bin_image import LoadFirmwareImage
from esptool.targets import CHIP_DEFS

from espflock.devices.flashing.bootloader import Chip
from espflock.devices.flashing.images import read_image, stock_choices, stock_image
from espflock.devices.flashing.interpreter import Interpreter
from espflock.devices.profiles import profile, profiles
from espflock.errors import UserError
from tests.desk import make_image

GOOD = make_image("esp32c3")


def test_profiles_agree_with_esptool():
    for each in profiles().values():
        rom = CHIP_DEFS[each.chip.lower().replace("-", "")]
        assert (each.chip_id, each.image_offset) == (rom.IMAGE_CHIP_ID, rom.BOOTLOADER_FLASH_OFFSET)


def test_a_hash_is_found_where_esptool_writes_it(tmp_path):
    application = LoadFirmwareImage("esp32c3", GOOD[0x10000:])
    application.segments[0].data += bytes(20)
    application.segments[0].name = ""
    (tmp_path / "a.bin").write_bytes(GOOD[:0x10000] + application.save(None))
    assert read_image(tmp_path / "a.bin").chip == "ESP32-C3"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.bin", b"", "not an ESP32 image"),
        ("a.bin", b"<!doctype html>" * 9, "not an ESP32 image"),
        ("a.bin", GOOD[:-1], "cut short"),
        ("a.bin", GOOD[:0x4000], "cut short"),
        ("a.bin", GOOD[:0x9000], "cut short"),
        ("a.bin", GOOD.replace(b"bootloader", b"bootleader"), "damaged"),
        ("a.bin", GOOD.replace(b"test image", b"best image"), "damaged"),
        ("a.bin", GOOD[:32] + b"\x32\x54\xcd\xab" + GOOD[36:], "no bootloader"),
        ("a.bin", make_image("esp32h2"), "does not know"),
        (profile("esp32-c3").image_url.rpartition("/")[2], GOOD, "wrong hash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=cause):
        read_image(tmp_path / name)


def test_the_advice_after_a_wrong_hash_works(tmp_path, monkeypatch):
    def retrieve(*_, **__):
        raise ValueError("SHA256 hash of downloaded file does not match the known hash")

    monkeypatch.setattr("pooch.retrieve", retrieve)
    stock = profile("esp32-c3")
    (by_hand := tmp_path / stock.image_url.rpartition("/")[2]).write_bytes(GOOD)
    for refused in (lambda: stock_image(stock), lambda: read_image(by_hand)):
        with pytest.raises(UserError, match=r"wrong hash.*another name.*--image"):
            refused()
    assert read_image(by_hand.rename(tmp_path / "mine.bin")).data == GOOD


@pytest.mark.parametrize(
    ("chip", "features", "variants"),
    [
        ("ESP32-S3", "Wi-Fi, Embedded PSRAM 8MB (AP_3v3)", ["_S3-SPIRAM_OCT"]),
        ("ESP32-S3", "Wi-Fi, Embedded PSRAM 2MB (AP_3v3)", ["_S3"]),
        ("ESP32-S3", "Wi-Fi, Embedded Flash 8MB (GD)", ["_S3"]),
        ("ESP32-S2", "Single Core, No Embedded PSRAM", ["_S2"]),
        ("ESP32", "Dual Core + LP Core", ["-SPIRAM", ""]),
        ("ESP32", "Embedded Flash", [""]),
        ("ESP32", "Embedded Flash, Embedded PSRAM", ["-SPIRAM"]),
    ],
)
def test_the_image_follows_the_chips_features(chip, features, variants):
    urls = [each.image_url for each in stock_choices(Chip(chip, "", features, 4 << 20), None)]
    assert [url.partition("GENERIC")[2].partition("-2026")[0] for url in urls] == variants


@pytest.mark.parametrize(
    ("machine", "ram", "name"),
    [
        ("Generic ESP32 module with SPIRAM with ESP32", 300_000, "esp32"),
        ("Generic ESP32 module with SPIRAM with ESP32", 4_400_000, "esp32-psram"),
        ("Generic ESP32S3 module with ESP32S3", 2_400_000, "esp32-s3-psram-quad"),
        ("Generic ESP32S3 module with Octal-SPIRAM with ESP32-S3", 8_700_000, "esp32-s3-psram"),
        ("LOLIN_C3_MINI with ESP32-C3FH4", 300_000, "esp32-c3"),
        ("LOLIN_S2_MINI with ESP32-S2FN4R2", 2_300_000, "esp32-s2-psram"),
        ("Generic ESP32S2 module with ESP32-S2", 200_000, None),
        ("ESP32C61 module with ESP32-C61", 300_000, None),
    ],
)
def test_the_profile_follows_the_chip_and_its_memory(machine, ram, name):
    interpreter = Interpreter(machine, "", (1, 29, 0), 11014, ram, [])
    if name:
        assert interpreter.profile.name == name
    else:
        with pytest.raises(UserError, match="does not run on"):
            _ = interpreter.profile
