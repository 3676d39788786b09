"""Each board holds the whole model and its own clients' data. Only adapters travel."""
