"""Write the table in docs/activators.md, and its picture, from the registry."""

import re
from pathlib import Path

import canter as ct

PAGE = Path(__file__).parents[1] / "docs/activators.md"
PICTURE = PAGE.with_suffix(".png")
_TABLE = re.compile(r"\| Name \| Formula \|.*?\n\n", re.DOTALL)


def _shown(value):
    return f'"{value}"' if isinstance(value, str) else f"{value:g}"


def row(name, activator):
    settings = activator.fields() or activator.traced.defaults
    listed = ", ".join(f"{key}={_shown(value)}" for key, value in settings.items())
    call = f"{name}({listed})" if settings else name
    others = [f"`{other}`" for other in ct.__all__ if getattr(ct, other) is activator]
    others = [other for other in others if other != f"`{name}`"]
    formula = activator.__doc__.replace("|", r"\|")
    return f"| `{call}` | {formula} | {', '.join(others)} |"


def table():
    rows = [row(name, activator) for name, activator in ct.activators.items()]
    return "\n".join(["| Name | Formula | Second names |", "|---|---|---|", *rows, "", ""])


def page():
    return _TABLE.sub(lambda _: table(), PAGE.read_text(encoding="utf-8"), count=1)


def main():
    PAGE.write_text(page(), encoding="utf-8")
    # The picture carries the table that it was drawn for, so that a test can tell if it is stale.
    ct.plot_activators().savefig(PICTURE, dpi=80, metadata={"Description": table()})


if __name__ == "__main__":
    main()
