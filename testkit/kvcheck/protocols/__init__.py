"""What kvcheck needs from a target of each level, and how a case's operations and settings reach one."""
