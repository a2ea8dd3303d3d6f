"""The wheel's build hook. It moves the top-level modules, and their imports, into the package."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    """Site-packages gets no name but plaintrain, so a user's own utils.py does no harm."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self._scratch = Path(self.root), tempfile.TemporaryDirectory()
        top = {path: f"plaintrain/{path.name}" for path in root.glob("*.py")}
        inside = [root / "plaintrain/__init__.py", *root.glob("plaintrain/**/[!_]*.py")]
        names = "|".join(path.stem for path in top)
        for path, target in (top | {p: p.relative_to(root).as_posix() for p in inside}).items():
            text = path.read_text("utf-8")
            text = re.sub(rf"(?m)^( *)(import ({names})\b)", r"\1from plaintrain \2", text)
            text = re.sub(rf"(?m)^( *from )(({names}) import)", r"\1plaintrain.\2", text)
            copy = Path(self._scratch.name, target.replace("/", "."))
            copy.write_text(text, "utf-8")
            build_data["force_include"][str(copy)] = target
