"""The first release's name for nanorudder/writing.py."""

import sys

from nanorudder import writing

sys.modules[__name__] = writing
