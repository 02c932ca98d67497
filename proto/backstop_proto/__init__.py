"""gRPC messages: our health stream and the part of the kubelet API that we read."""
