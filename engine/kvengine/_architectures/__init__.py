"""The built-in architectures, written with the extension API alone.

A family is a file. A larger one is a folder, whose `__init__.py` is the diagram, with the hyperparameters and any mixer
of its own beside it.
"""
