"""Scheduling, and the step that every back end runs. Nothing here imports an array framework."""
