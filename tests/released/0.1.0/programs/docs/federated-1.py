import numpy as np


def median(updates):
    return {name: np.median([each.change[name] for each in updates], axis=0) for name in updates[0].change}
