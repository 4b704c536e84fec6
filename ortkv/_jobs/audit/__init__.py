"""Runs within a stated error: plan on some rows, and audit on others. See docs/audits.md."""
