"""`tvm-passes cache`"""

from ..runtime import cache as builds
from . import output
from .text import size


def cache(clear: bool) -> None:
    if (folder := builds.folder()) is None:
        output.say("The cache is off, since TVM_PASSES_CACHE is empty or there is no home folder.")
        return
    output.say(f"Folder: {folder}")
    if refusal := builds.refusal(folder):
        output.say(f"Not used: {refusal}")
    entries = builds.entries(folder)
    count, total = sum(entry.is_build for entry in entries), sum(entry.size for entry in entries)
    if clear:
        builds.clear(folder)
        output.say(f"Builds removed: {count} ({size(total)})")
    else:
        output.say(f"Builds: {count}")
        output.say(f"Size: {size(total)}, with a limit of {size(builds.LIMIT)}")
