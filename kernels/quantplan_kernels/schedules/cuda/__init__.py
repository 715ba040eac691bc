"""The GPU's schedules."""
