"""The day's dose, and how it differs from the plan's."""
