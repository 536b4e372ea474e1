"""A course of treatment: its fractions, the dose that they add up to, and whether to replan."""
