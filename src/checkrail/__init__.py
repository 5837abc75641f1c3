"""Guard an AI agent from inside its process."""
