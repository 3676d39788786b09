"""Text into training windows."""
