"""Tells stories from power-up on, with no PC. Copy it to the lead that `espflock deploy` names."""

from flock.writer import Model

PROMPT = "Once upon a time"

model = Model()
print(PROMPT, end="")
for piece in model.generate(PROMPT, tokens=1000, go_on=True):
    print(piece, end="")
print("\nThe end.")
