"""Numbers and periods, as people read them."""

from datetime import date

# A change of less than this is called none.
NEGLIGIBLE_CHANGE = 0.001


def amount(number: float) -> str:
    if abs(number) >= 10 or float(number).is_integer():
        return f"{number:,.0f}"
    return f"{number:.2f}" if abs(number) >= 0.01 else f"{number:.4f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dates(first: int, last: int) -> str:
    return " to ".join(dict.fromkeys(str(date.fromtimestamp(t)) for t in (first, last)))


def percent(setting: float) -> str:
    """As it was written: 0.005 is 0.5%."""
    return f"{setting * 100:g}%"


def less_memory(change: float) -> str:
    """How much was reserved beside what was asked, from the share saved."""
    if abs(change) < NEGLIGIBLE_CHANGE:
        return "about as much memory"
    size = f"{abs(change):.0%}" if abs(change) >= 0.1 else f"{abs(change):.1%}"
    return f"{size} {'less' if change > 0 else 'more'} memory"
