"""The catalog in words: for `gpusleuth patterns`, and as docs/patterns.md."""

from gpusleuth.detectors.catalog import built_in_patterns
from gpusleuth.detectors.pattern import Pattern
from gpusleuth.detectors.verdicts.actions import example_command

_INTRODUCTION = """\
# Patterns

<!-- `make docs` writes this page from detectors/patterns/. -->

`gpusleuth patterns` lists these, and `gpusleuth patterns ID` prints one. The severity and action
are the usual ones; a verdict may give others to suit its evidence. To add your own, see
[Extending](extending.md).
"""


def describe(pattern: Pattern) -> str:
    """Markdown that also reads well on a terminal."""
    drains = "drains the node" if pattern.remedy.drain else "drains nothing"
    commands = {
        name: command
        for name in ("Slurm", "Kubernetes")
        if (command := example_command(pattern.remedy, pattern.id, name.lower()))
    }
    parts = [
        f"## {pattern.id}",
        f"{pattern.title}. It is {pattern.severity}, and {drains}.",
        pattern.remedy.text,
        "\n".join(f"- {name}: `{command}`" for name, command in commands.items()),
        pattern.runbook,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_page() -> str:
    ordered = sorted(built_in_patterns(), key=lambda pattern: pattern.id)
    rows = "".join(f"| [`{p.id}`](#{p.id}) | {p.title} |\n" for p in ordered)
    table = f"| Pattern | Meaning |\n| --- | --- |\n{rows}"
    return "\n".join([_INTRODUCTION, table, *map(describe, ordered)])


if __name__ == "__main__":
    print(as_page(), end="")
