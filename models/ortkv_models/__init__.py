"""AB-UPT and the exporters. Everything here needs torch."""
