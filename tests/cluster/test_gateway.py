from unittest import mock

import pytest

from espflock.cluster.gateway import Gateway
from espflock.devices.console import Arrival
from flockcore import lines

RING_BYTES = 259
BOOT = ("rst:0xc (RTC_SW_CPU_RST)", "entry 0x403cc710")


@pytest.mark.parametrize("boot_at", [0, 10, 990, 1490, 5000, 20_000])
def test_a_program_that_does_not_read_is_left_room_for_ctrl_c(boot_at):
    """The host reads a boot's lines some time after the reset has emptied the ring."""
    console = mock.Mock(idle=True, bytes_received=1)
    gateway, sent_at = Gateway(console), []
    console.send.side_effect = lambda frame: sent_at.append((now, lines.encode_line(lines.TO_BOARD, frame)))
    for now in range(0, 60_000, 10):
        gateway.poll(now)
        for late, text in zip((100, 300), BOOT, strict=True):
            if now == boot_at + late:
                gateway.take(Arrival(console, text=text))
    unread = [(at, line) for at, line in sent_at if at >= boot_at]
    assert sum(len(line) for _, line in unread) < RING_BYTES - 20  # nudges and Ctrl-C follow
    assert unread[-1][0] > boot_at + 7000  # for a slow boot
