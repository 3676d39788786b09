"""Multilayer perceptrons that tell classes of sensor data apart."""
