from espflock.sim.peripherals import Output


def test_outputs_show_levels_and_pixels_until_a_hard_reset(bench):
    cluster, board = bench.repls("esp32")
    board.run("""
        from machine import Pin
        import neopixel
        led = Pin(2, Pin.OUT)
        led.on(); led.off(); led.toggle(); led(1)
        strip = neopixel.NeoPixel(Pin(4), 2)
        strip[1] = (1, 2, 3)
        strip.write(); strip.write()
    """)
    shown = {2: Output(1, 3), 4: Output(0, 1, bytes([0, 0, 0, 2, 1, 3]))}
    assert cluster.outputs(0) == shown
    assert board.value("led is Pin(2), led(), strip[1]") == (True, 1, (1, 2, 3))
    assert board.value("Pin(5, Pin.IN)(), Pin(5, pull=Pin.PULL_UP)(), Pin(5, Pin.IN)()") == (0, 1, 1)
    assert board.error("Pin(24)") == "ValueError: invalid pin"
    assert board.error("Pin(34, Pin.OUT)") == "ValueError: pin can only be input"
    board.transport.enter_raw_repl(soft_reset=True)
    assert cluster.outputs(0) == shown
    cluster.reset(0)
    assert cluster.outputs(0) == {}
