"""Pulls the anchors' rows of each tensor apart from the queries'."""
