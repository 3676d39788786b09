"""Runs one of Flower's strategies over the adapters, and saves the best."""

import json

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from espflock.api.flower import build_strategy, serve

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    if not (config["model"] and config["output"]):
        raise ValueError("Give --run-config a `model` and an `output`, as absolute paths.")
    strategy = build_strategy(
        str(config["strategy"]), str(config["privacy"]), str(config["arguments"]), int(config["pcs"])
    )
    summary = serve(
        strategy,
        grid,
        str(config["model"]),
        str(config["output"]),
        rounds=int(config["rounds"]),
        seed=int(config["seed"]),
        config={"local-rounds": config["local-rounds"]},
    )
    print(json.dumps(summary))
