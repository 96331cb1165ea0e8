"""How names and sizes are shown. `output` prints them, with a library that is slow to import."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size(count: int) -> str:
    for unit, least in ("GB", 1e9), ("MB", 1e6):
        if count >= least:
            return f"{count / least:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
