"""Finding a target by its name, and making it from its arguments."""
