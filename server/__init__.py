"""The gRPC front end behind `stageline serve`. Internal: its interface is `pipeline.proto`."""
