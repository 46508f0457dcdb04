"""The first release's name for nanorudder/writing.py."""

from nanorudder.writing import *  # noqa: F403
