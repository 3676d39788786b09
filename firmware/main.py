# espflock
from flock.start import start

start()
