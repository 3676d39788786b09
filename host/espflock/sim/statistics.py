"""What a virtual board has done since its cluster started."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    console_bytes_in: int  # from the host
    console_bytes_out: int
    console_bytes_dropped: int  # input that met a full ring
    radio_frames_sent: int
    radio_bytes_sent: int
    radio_frames_received: int
    radio_frames_dropped: int  # a full ring, a frame too long for this board, or no memory for the driver
    wire_writes: int
    wire_bytes_sent: int
    wire_bytes_dropped: int  # a full receive buffer
    frames_lost: int  # to injected faults
    frames_damaged: int
    wire_interrupts: int  # that received bytes would raise on a chip
    flash_lookups: int  # of a path
    flash_reads: int  # by the filesystem
    flash_bytes_read: int
    collections: int  # of garbage, asked for or not
    heap_walks: int  # calls of gc.collect, gc.mem_free and gc.mem_alloc
    resets: tuple[str, ...]  # the cause of each
    tx_power_dbm: float
    radio_rate: int  # one of espnow's RATE_ constants
