"""Measurements: the tables of docs/results.md and docs/variants.md. See main.py."""
