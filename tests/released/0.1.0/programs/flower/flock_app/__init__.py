"""A Flower app whose clients are PCs with ESP32 boards."""
