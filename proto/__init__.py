"""What both ends of a connection share. Internal, except for `pipeline.proto`."""
