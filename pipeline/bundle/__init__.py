"""A planned pipeline in one file, and one stage for another machine. See docs/bundles.md."""
