"""The two sides of a Flower app. It needs the extra `flower`, so `espflock.api` does not import it."""

from espflock.training.flower import build_strategy, client_app, serve

__all__ = ["build_strategy", "client_app", "serve"]
