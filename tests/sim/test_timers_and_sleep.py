import pytest


@pytest.mark.parametrize("waiting", ["pass", "time.sleep_ms(5)"])
def test_timers_call_back_also_in_a_busy_loop(bench, waiting):
    _cluster, board = bench.repls("esp32-c3")
    board.run(f"""
        import time
        from machine import Timer
        ticks, once = [], []
        Timer(0, freq=100, callback=ticks.append)
        Timer(mode=Timer.ONE_SHOT, period=1, callback=once.append)
        while len(ticks) < 5: {waiting}
        Timer(0).deinit()
        time.sleep_ms(1)
        count = len(ticks)
        time.sleep_ms(30)
    """)
    assert board.value("len(ticks) - count, len(once), ticks[0] is Timer(0)") == (0, 1, True)
    assert board.error("Timer(2)").endswith("there are only 2 hardware timers")


def test_the_watchdog_restarts_a_busy_loop_and_not_one_that_feeds_it(bench):
    main = """
        import machine, time
        print("cause", machine.reset_cause())
        if machine.reset_cause() == machine.HARD_RESET:
            watchdog = machine.WDT(timeout=400)
            for _ in range(60):
                watchdog.feed()
                time.sleep_ms(10)
            print("fed")
            while True: pass
    """
    cluster, port = bench.console("esp32", main)
    assert b"fed\r\n" in port.read_until(b"cause 3")
    assert cluster.statistics()[0].resets == ("hard", "watchdog")


def test_the_watchdog_outlasts_a_soft_reset(bench64):
    cluster, board = bench64.repls()
    board.transport.exec_raw_no_follow("import machine\nmachine.WDT(timeout=300)\nmachine.soft_reset()")
    bench64.until(lambda: "watchdog" in cluster.statistics()[0].resets, 10)


SLEEPER = """
    import machine
    from machine import Pin
    rtc = machine.RTC()
    print("woke", machine.reset_cause(), machine.wake_reason(), rtc.memory())
    if machine.reset_cause() != machine.PWRON_RESET:
        rtc.memory(rtc.memory() + b"x")
        if len(rtc.memory()) == 1:
            machine.deepsleep(20)
        Pin(4, Pin.IN, Pin.PULL_UP).irq(trigger=Pin.WAKE_LOW, wake=machine.DEEPSLEEP)
        machine.deepsleep()
"""


@pytest.mark.parametrize("paced", [False, True])
def test_deep_sleep_ends_by_time_or_pin_and_keeps_the_rtcs_memory(bench, paced):
    cluster, port = bench.console("esp32", SLEEPER, paced=paced)
    assert port.read_until(b"woke 4 4 b'x'").endswith(b"woke 4 4 b'x'")
    bench.until(lambda: cluster.states() == ["asleep"], 10)
    cluster.drive(0, 4, 0)
    cluster.drive(0, 4, None)
    assert port.read_until(b"woke 4 2 b'xx'").endswith(b"woke 4 2 b'xx'")
    cluster.power_off(0)
    assert cluster.states() == ["off"]
    cluster.power_on(0)
    assert port.read_until(b"woke 1 0 b''").endswith(b"woke 1 0 b''")


def test_light_sleep_goes_on_where_it_was(bench):
    cluster, board = bench.repls("esp32-s3")
    board.run("import machine, time\nstart = time.ticks_ms()\nmachine.lightsleep(50)")
    assert board.value("time.ticks_diff(time.ticks_ms(), start) >= 49, machine.wake_reason()") == (True, 4)
    board.run("machine.Pin(4).irq(trigger=machine.Pin.WAKE_HIGH, wake=machine.SLEEP)")
    board.transport.exec_raw_no_follow("machine.lightsleep()\nprint(machine.wake_reason())")
    cluster.drive(0, 4, 1)
    assert board.transport.follow(10)[0].strip() == b"2"


def test_a_cut_in_mid_write_lasts_until_the_power_is_restored(bench64):
    cluster, board = bench64.repls(files={"/note": b"old"})
    cluster.power_off(0, writes=2)
    assert board.value("1") == 1
    board.transport.exec_raw_no_follow("with open('note', 'w') as file: file.write('new' * 3000)")
    bench64.until(lambda: cluster.states() == ["off"], 10)
    cluster.power_on(0)
    board.serial.read_until(b">>> ")
    board.transport.enter_raw_repl(soft_reset=False)
    assert board.value("open('note').read()") == "old"


def test_a_callback_may_write_files_while_the_program_does(bench):
    _cluster, board = bench.repls()
    board.run("""
        from machine import Timer
        calls = 0
        def log(_):
            global calls
            with open("log", "a") as file: file.write("x")
            calls += 1
        timer = Timer(0, period=5, callback=log)
        data = bytes(range(256)) * 20
        while calls < 5:
            with open("data", "wb") as file: file.write(data)
            with open("data", "rb") as file: assert file.read() == data
        timer.deinit()
    """)
    assert board.value("open('log').read() == 'x' * calls")


def test_an_error_in_a_callback_is_printed_and_ends_nothing(bench):
    _cluster, board = bench.repls()
    printed = board.run("""
        import machine, time
        calls = []
        timer = machine.Timer(0, period=5, callback=lambda _: calls.append(1) or 1 / 0)
        while len(calls) < 2: time.sleep_ms(1)
        timer.deinit()
    """)
    assert printed.count("ZeroDivisionError") >= 2
