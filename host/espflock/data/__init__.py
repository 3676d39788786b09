"""Text into training windows, and tables into rows."""
