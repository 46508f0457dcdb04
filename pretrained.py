"""The first release's name for nanorudder/pretrained.py."""

from nanorudder.pretrained import *  # noqa: F403
