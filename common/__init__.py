"""What callers and servers share, with no gRPC: errors, arrays, results, the calls and waits."""
