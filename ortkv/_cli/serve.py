"""`ortkv serve`"""

from contextlib import suppress

import click

import ortkv
from ortkv._cli import terminal


@click.command("serve")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    metavar="N",
    help="0 takes any free port.",
)
def command(port: int) -> None:
    """Serve the flow demo's web page on localhost.

    The model runs in the browser. The first use fetches onnxruntime-web with npm.
    """
    from ortkv._apps.demo import flow
    from ortkv._apps.web import npm
    from ortkv._apps.web.server import Server

    with terminal.working(f"Getting {npm.PACKAGE}"):
        runtime = npm.onnxruntime_web()
    with terminal.working("Compiling and checking the flow model"):
        sample = flow.sample_feeds(flow.Body(), anchors=256, queries=256)
        bundle = ortkv.optimize(flow.MODEL, query=flow.QUERIES, sample=sample, target="portable")
    with Server(port, {"onnxruntime": runtime, "bundle": bundle.folder}) as server:
        terminal.say(f"Open {server.url} in a browser. Ctrl-C stops the server.")
        with suppress(KeyboardInterrupt):
            server.serve_forever()
