def accuracy(history: History) -> Iterator[Block]:
    if curve := points(history.column("step"), history.column("accuracy")):
        yield Chart("Accuracy", "Steps", [Line("Training", curve)], includes=[0, 1])
