"""Quantities as people read them."""


def format_bytes(count: float) -> str:
    """`1048576` as "1.0 MiB"."""
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 1023.5:
            break
    return f"{count:.1f} {unit}" if abs(count) < 99.95 else f"{count:.0f} {unit}"


def plural(count: int, noun: str, many: str | None = None) -> str:
    """`(2, "trip")` as "2 trips"."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"
