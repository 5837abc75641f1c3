"""What a trace is made of: spans, canonical JSON, redaction, and their files."""
