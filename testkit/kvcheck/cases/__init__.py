"""Cases: plain data that says what to do to a memory."""
