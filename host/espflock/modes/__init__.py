"""Ways to run a model, behind one small interface."""
