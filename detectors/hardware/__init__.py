"""Faults of machines and devices, and whether one lies behind a job's trouble."""
