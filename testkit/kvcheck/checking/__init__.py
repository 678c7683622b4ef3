"""One case against one target. It is not named `check`, since that would hide the function `kvcheck.check`."""
