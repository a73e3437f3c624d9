"""What surrounds the loop: devices, optimizer, checkpoints and metrics."""
