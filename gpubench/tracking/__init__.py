"""Holds runs to their history: judges one, confirms its slowdowns by measuring again, and runs a whole night."""
