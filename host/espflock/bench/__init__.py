"""Instruction counts under emulation."""
