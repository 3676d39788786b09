from espflock.devices.profiles import parse_boards
from espflock.sim.cluster import VirtualCluster

profiles = parse_boards("2xesp32-s3")
with VirtualCluster(profiles, [{"/main.py": b"print('hello')"}, {}]) as cluster:
    print(cluster.ports, cluster.macs)
