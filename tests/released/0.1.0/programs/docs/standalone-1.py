from flock.writer import Model

model = Model()
for piece in model.generate("Once upon a time", tokens=1000, go_on=True):
    print(piece, end="")
