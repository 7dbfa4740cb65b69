"""The commands on the README's first screen, so that tests run them word for word."""

from .shell import REPOSITORY


def command_with(words: str) -> str:
    first_screen = (REPOSITORY / "README.md").read_text().split("\n## ")[0]
    blocks = first_screen.split("```")[1::2]
    (line,) = [line for block in blocks for line in block.splitlines() if words in line.split(" # ")[0]]
    return line
