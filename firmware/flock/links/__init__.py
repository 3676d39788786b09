"""Links carry frames: `send(frame)`, and `receive()` for the next good one or None."""
