"""Holding on to boards while the program does something else, such as waiting for its user."""

import threading

from espflock.cluster.cluster import Cluster
from espflock.progress import Observer


class Idling:
    """A thread goes on greeting the boards. Their leases would otherwise lapse, and their wires slow down.

    Nothing else may use the cluster until `end`.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._observer = cluster, cluster.observer
        self._ending = threading.Event()
        self._error: Exception | None = None
        cluster.observer = Observer()  # the caller's expects no other thread
        self._thread = threading.Thread(target=self._wait, daemon=True)
        self._thread.start()

    def _is_over(self) -> bool:
        self._cluster.progress_at = self._cluster.now  # none is expected
        return self._ending.is_set()

    def _wait(self) -> None:
        try:
            self._cluster.wait(self._is_over)
        except Exception as error:  # `end` hands it to the caller's thread
            self._error = error

    def end(self) -> Exception | None:
        """Gives what went wrong meanwhile."""
        self._ending.set()
        self._thread.join()
        self._cluster.observer = self._observer
        return self._error
