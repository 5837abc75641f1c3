"""Adapters that put a checkrail guard inside agent frameworks, one module for each."""
