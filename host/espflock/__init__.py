"""Run and fine-tune a model across ESP32 boards."""
