"""Plans the trials of a sweep file, and runs them as Ray tasks."""
