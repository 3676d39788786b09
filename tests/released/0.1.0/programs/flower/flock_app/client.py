"""Each SuperNode's `--node-config` names its model, its data and its boards."""

from espflock.api.flower import client_app

app = client_app
