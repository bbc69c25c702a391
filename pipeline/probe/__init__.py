"""Tries things out away from the front process: it lists devices, measures and traces."""
