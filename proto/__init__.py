"""The wire: the protocol, its codecs and TLS. Internal, except for `pipeline.proto`."""
