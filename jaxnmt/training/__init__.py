"""Loss, optimizer, train step, sharding, checkpoints, validation and the training loop."""
