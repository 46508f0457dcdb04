"""The first release's name for nanorudder/pretrained.py."""

import sys

from nanorudder import pretrained

sys.modules[__name__] = pretrained
