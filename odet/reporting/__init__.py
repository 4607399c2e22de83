"""What the user sees: the terminal and the log file."""
