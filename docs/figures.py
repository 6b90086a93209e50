"""Draws the figures of the README and the tutorials, by running their own code in this folder."""

import os
import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent

if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    os.chdir(DOCS)
    for page in pages or [DOCS.parent / "README.md", *sorted(DOCS.glob("tutorial-*.md"))]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)
        exec(compile("\n".join(blocks), page.name, "exec"), {})
