# Installed by espflock.
import flock

flock.serve()
