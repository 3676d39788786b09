import os
from collections import deque

from flockcore.delivery import Endpoint


def test_delays_that_come_in_bursts_cause_no_resends():
    """Each fourth message waits longer for a radio that grows crowded, and the others do not wait."""
    air, answers = deque(), deque()
    sender = Endpoint(1, lambda frame: air.append(bytes(frame)), os.urandom)
    receiver = Endpoint(2, lambda frame: answers.append(bytes(frame)), os.urandom)
    now = delivered = 0
    for number in range(40):
        sender.send(2, b"vector")
        free_at = now + 10 * number * (number % 4 == 1)
        while sender.backlog(2):
            now += 1
            sender.poll(now)
            while air and now >= free_at:
                delivered += receiver.receive(air.popleft(), now) is not None
            receiver.poll(now)
            while answers:
                sender.receive(answers.popleft(), now)
    assert (delivered, sender.resends) == (40, 0)
