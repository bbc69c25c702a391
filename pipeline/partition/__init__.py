"""Reading a model, choosing where to cut it, and writing the parts. Nothing here runs a model."""
