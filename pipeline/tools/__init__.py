"""What `plan`, `verify`, `profile`, `bench` and `build` do."""
