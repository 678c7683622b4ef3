"""What an architecture declares: hyperparameters, weights and memory."""
