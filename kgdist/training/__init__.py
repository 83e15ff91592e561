"""Engine set-up, task sampler, step loop, optimizer, checkpoints and monitoring."""
