"""Reads a Hugging Face config.json: transformers builds the model on the meta device, and it is read as a module."""

from gpubench.importers.hugging_face.reader import read_config
from gpubench.importers.hugging_face.step import Mode, Step

__all__ = ["Mode", "Step", "read_config"]
