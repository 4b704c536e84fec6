"""The demo and the web page."""
