"""The public functions and classes, which join the layers below."""
