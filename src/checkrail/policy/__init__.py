"""Policies, and the one engine that applies them to live calls and to recorded ones."""
