"""The Python interface. The ideas are in the five scripts; this package only adds to them."""

from functools import partial, update_wrapper

import costs
from costs import Cost, heading
from nanorudder.files.tables import FORMATS
from nanorudder.training.first_use import open_run
from nanorudder.writing.generate import generate, stream
from nanorudder.writing.processor import logits_processor
from plan import Planner
from runs import InputError

learned = update_wrapper(partial(costs.learned, formats=FORMATS), costs.learned)  # reads tables too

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
