"""Reads a PyTorch module by running one step of it, and holds what was read to PyTorch's own count of that step."""
