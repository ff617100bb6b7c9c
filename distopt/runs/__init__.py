"""What a run leaves behind and shows: its folder, checkpoints, logs and progress."""
