"""The limits of plan.py's loop. Each is immutable, has one job, and wraps another limit."""
