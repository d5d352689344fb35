"""Schedules and renders programs for CPUs with vectors."""
