"""The code that made a run: noting it, keeping it, and running it again."""
