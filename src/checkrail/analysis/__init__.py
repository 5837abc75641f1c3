"""Check a policy before it ships."""
