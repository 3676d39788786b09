from flock.sensor import Model  # first: its kernels need memory that Wi-Fi may take

# Start Wi-Fi here, if you use it: its driver needs memory that the model may take.
model = Model()
label, confidence = model.predict(sample)
model.learn(sample, "walking")
model.poll()  # in the main loop
