"""What a correct memory must do. It shares the architectures and their ops with the engine, and nothing else."""
