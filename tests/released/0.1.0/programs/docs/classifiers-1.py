from flock.features import Features

features = Features(spec)  # Classifier.load(path).window.spec, on the PC
row = features.add((ax, ay, az))  # None until a window is complete; the next window reuses the row
features.reset()  # after a pause
