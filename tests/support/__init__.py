"""What tests in several folders share. What the tools need too is in tools/graphs."""
