"""The fault run. Each part returns its figures, and raises if an answer is wrong or missing."""
