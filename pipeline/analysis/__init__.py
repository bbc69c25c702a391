"""Questions about a pipeline: how fast is it, is it right, and which layout would be best."""
