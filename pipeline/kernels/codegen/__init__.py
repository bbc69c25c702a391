"""From groups of steps to launches, with the text of their kernels."""
