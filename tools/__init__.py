"""The programs that measure kvcheck. The tests use the faults that they plant."""
