"""Text for a terminal."""

from collections.abc import Sequence

from dataprovider.text import printable


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(widths[at]) if at < left else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
