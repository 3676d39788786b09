"""Models that stay on boards: what each board gets, what it keeps, and the update itself."""
