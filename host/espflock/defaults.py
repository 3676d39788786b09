"""Default settings, where the command line can show them without importing anything heavy."""

CONTEXT = 64
RANK = 2
RATE = 0.01
TRAINING_TOKENS = 8192
BENCH_TOKENS = 256
GENERATED_TOKENS = 64
TEMPERATURE = 0.8
BAUD = 2_000_000
BAUDS = (9600, 5_000_000)  # the least and the most
RETRIES = 8
WAIT_S = 60.0
DEMO_MODEL = "fables"
DEMO_BOARDS = "6xesp32-s3"
