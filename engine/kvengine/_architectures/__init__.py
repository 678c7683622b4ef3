"""The built-in architectures, one file a family, written with `kvengine.ext` alone."""
