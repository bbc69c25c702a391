"""What GPU back ends share: all but the vendor's calls, which are a `Driver`'s."""
