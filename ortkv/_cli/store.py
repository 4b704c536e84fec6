"""`ortkv store`"""

import time

import click

from ortkv._cli import terminal


@click.command("store")
@click.option("--clear", is_flag=True, help="Remove them all. Sessions that are open go on.")
def command(clear: bool) -> None:
    """List the bundles that the drop-in keeps.

    ORTKV_CACHE_DIR sets the folder, and ORTKV_STORE_GB its size limit.
    """
    from ortkv._api.dropin import store

    entries = store.trim(0) if clear else store.entries()
    count = f"{len(entries)} bundle{'s' * (len(entries) != 1)}"
    total = f"{count}, {terminal.size(sum(entry.nbytes for entry in entries))}"
    if clear:
        terminal.say(f"Removed {total}, from {store.root()}")
        return
    if entries:
        rows = (
            (e.folder.name, terminal.size(e.nbytes), time.ctime(e.used), e.model) for e in entries
        )
        terminal.say_table(("folder", "size", "last used", "model"), rows)
    terminal.say(f"{total} of at most {terminal.size(store.limit())}, in {store.root()}")
