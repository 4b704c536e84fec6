"""The JavaScript runner, the page that demonstrates it, and their server."""
