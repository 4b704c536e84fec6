"""Gives masks and softmaxes the one form that later passes can reason about."""
