"""Stageline side by side with what its users would pick instead, and with the floors."""
