"""Consumes verdicts: tells people, and drains nodes where that is allowed."""
