"""The `stageline` command. Internal: its interface is the command line."""
