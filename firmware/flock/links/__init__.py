"""Links carry frames: `send(frame)`, and `receive()` for the next good one or None.

That frame is valid until the next call. `traffic` counts the frames and bytes sent, and those received.
Neither call allocates, under the rules that `flockcore.delivery` gives.
"""
