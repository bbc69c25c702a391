"""A language model's text, and the choice of its steps. Nothing here starts a process."""
