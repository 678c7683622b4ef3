"""The built-in targets. They register under `kvcheck.targets` as any other does, and nothing else imports them."""
