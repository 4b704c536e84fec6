"""The demo: a small trained AB-UPT, its exact solution and a picture of both. Needs no torch."""
