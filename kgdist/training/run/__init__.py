"""What a run keeps: its folder and stored settings, checkpoints and logs, and the weights that it starts from."""
