"""The public functions, each of which reads from top to bottom, and what only they need."""
