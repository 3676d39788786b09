import pytest

from espflock.errors import UserError
from espflock.sim.peripherals import Output
from espflock.sim.recordings import voltages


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


def test_an_input_is_driven_from_outside_and_interrupts_on_its_edge(bench):
    cluster, board = bench.repls("esp32-c3", inputs={0: {3: 1}})
    board.run("""
        from machine import Pin
        seen = []
        Pin(9, Pin.IN).irq(seen.append, Pin.IRQ_FALLING)
    """)
    assert board.value("Pin(3)(), Pin(4)(), Pin(9)()") == (1, 0, 1)  # BOOT has a resistor
    for level in (0, None, 0, 0):
        cluster.drive(0, cluster.boot_button(0), level)
    assert board.value("Pin(9)()") == 0
    bench.until(lambda: board.value("seen == [Pin(9)] * 2"), 10)
    with pytest.raises(UserError, match="has no pin 22"):
        cluster.drive(0, 22, 1)


def test_the_adc_gives_what_is_played_to_it(bench):
    cluster, board = bench.repls("esp32-s3")
    cluster.play(0, voltages(1.65), 4)
    board.run("from machine import ADC, Pin\nadc = ADC(Pin(4))")
    assert board.value("adc.read(), adc.read_uv(), adc.read_u16()") == (2047, 1_650_000, 32759)
    assert board.value("ADC(4, atten=ADC.ATTN_0DB).read()") == 4095
    assert board.error("ADC(40)") == "ValueError: invalid pin"
    cluster.play(0, voltages([0.5, 1], 100), 4)
    board.run("seen = set()\nwhile len(seen) < 2: seen.add(adc.read_uv())")
    assert board.value("seen") == {500_000, 1_000_000}


def test_peripherals_take_little_of_the_heap(bench):
    _cluster, board = bench.repls()
    board.run("""
        import gc
        from machine import ADC, I2C, WDT, Pin, Timer
        def cost(make):
            gc.collect()
            before = gc.mem_alloc()
            kept = make()
            gc.collect()
            return gc.mem_alloc() - before
        makers = [lambda: Pin(4, Pin.OUT), lambda: I2C(0), lambda: ADC(4), lambda: Timer(0), WDT]
    """)
    assert all(cost <= 320 for cost in board.value("[cost(make) for make in makers]"))
