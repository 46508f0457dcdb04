"""What is added to the scripts' command lines: further flags, streaming, and the trace."""
