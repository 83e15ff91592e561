"""What each step trains on: its task, its micro-batches, their augmentation, and reading them ahead."""
