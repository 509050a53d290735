"""Awkward ops that each pin a corner. Every module here has EXAMPLES by name, and the shared tests run them all.

A module may also have pytorch(torch, op, tensors), the forward pass of its ops in PyTorch.
"""

import pkgutil
from importlib import import_module

from gpubench.ops import Image, Sequences


def image(channels, height, width):
    return Image(channels=channels, height=height, width=width)


def sequences(steps, features, lengths=None):
    return Sequences(steps=steps, features=features, lengths=lengths)


def modules():
    return [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
