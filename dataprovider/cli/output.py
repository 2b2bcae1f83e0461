"""Text for a terminal."""

from collections.abc import Sequence


def printable(text: str, keep: str = "") -> str:
    """Names come from users' files, so control characters in them are shown and not obeyed."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
