"""A planned pipeline in one file. docs/bundles.md has the format."""
