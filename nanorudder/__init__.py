"""The Python interface. The ideas are in the five scripts; this package only adds to them."""

import disk
from console import InputError
from costs import heading, learned
from nanorudder.files import tables
from nanorudder.training.first_use import open_run
from nanorudder.writing.generate import generate, stream
from nanorudder.writing.planner import Cost, Planner
from nanorudder.writing.processor import logits_processor

disk.READERS |= tables.READERS

__all__ = [
    "Cost",
    "InputError",
    "Planner",
    "generate",
    "heading",
    "learned",
    "logits_processor",
    "open_run",
    "stream",
]
