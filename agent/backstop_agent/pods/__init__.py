"""What the kubelet knows: which devices are offered, and which pods hold them."""
