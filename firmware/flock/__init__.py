"""The espflock firmware."""
