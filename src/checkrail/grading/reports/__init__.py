"""A report for the terminal, for CI and as a web page."""
