"""A small server on kvengine's usage API: the example of a `ServingTarget`, and the place to plant faults."""
