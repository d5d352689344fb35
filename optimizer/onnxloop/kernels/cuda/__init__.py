"""Schedules and renders programs for NVIDIA GPUs."""
