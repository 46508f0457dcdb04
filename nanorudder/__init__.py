"""The Python interface. The ideas are in the five scripts; this package holds their machinery.

Names are imported on first use, since the scripts themselves import from this package.
"""

import importlib
from typing import Any

from nanorudder import old_names as old_names

HOMES = {
    "open_run": "nanorudder.runs",
    "learned": "costs",
    "heading": "costs",
    "Cost": "costs",
    "Planner": "plan",
    "generate": "nanorudder.writing",
    "stream": "nanorudder.writing",
    "logits_processor": "nanorudder.processor",
}
__all__ = list(HOMES)


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'nanorudder' has no attribute '{name}'")
    return getattr(importlib.import_module(HOMES[name]), name)
