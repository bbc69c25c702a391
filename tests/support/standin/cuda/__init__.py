"""A stand-in for the package that finds NVIDIA's libraries."""
