"""What the transformers and mlx-lm targets share.

Their sessions drive the library by writing lines of Python and running them, so a reproducer is the very program
that failed, and cannot drift from the adapter.
"""
