"""Skills in the open Agent Skills format: folders with a SKILL.md, listed by description and loaded on demand."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_sync.errors import ToolError, missing_extra
from agent_sync.messages import Media
from agent_sync.tools.tool import FunctionTool

_ENTRY = "SKILL.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_LONGEST_NAME = 64
_LONGEST_DESCRIPTION = 1024
_LARGEST_FILE = 5_000_000
_MOST_LISTED = 200
_MEDIA = {  # each suffix's type, and how such a file begins
    ".gif": ("image/gif", b"GIF8"),
    ".jpeg": ("image/jpeg", b"\xff\xd8"),
    ".jpg": ("image/jpeg", b"\xff\xd8"),
    ".pdf": ("application/pdf", b"%PDF"),
    ".png": ("image/png", b"\x89PNG"),
    ".webp": ("image/webp", b"RIFF"),
}


@dataclass(frozen=True)
class Skill:
    """One skill folder, found valid."""

    name: str
    description: str
    instructions: str
    folder: Path

    @classmethod
    def read(cls, folder: Path) -> Skill:
        """Raises `ValueError`, naming the file and the cure, for a malformed skill."""
        try:
            fields, instructions = _split((folder / _ENTRY).read_text(encoding="utf-8-sig"))
            return cls(_name(fields, folder), _description(fields), instructions.strip(), folder.resolve())
        except UnicodeDecodeError:
            problem = "it is not UTF-8 text; save it as UTF-8"
        except ValueError as error:
            problem = str(error)
        raise ValueError(f"{folder / _ENTRY} is not a valid skill: {problem}.")

    def files(self) -> Iterator[str]:
        """The paths that `open` would serve."""
        for parent, folders, names in os.walk(self.folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths = (Path(parent, name).relative_to(self.folder).as_posix() for name in sorted(names))
            yield from (path for path in paths if path != _ENTRY and self._find(path))

    def open(self, path: str) -> str | Media:
        """A text, image or PDF of this skill. Raises `ToolError` for anything else."""
        file = self._find(path)
        if file is None:
            raise ToolError(f"The skill {self.name} has no file {path!r}; load it with no file to list them.")
        if file.stat().st_size > _LARGEST_FILE:
            raise ToolError(f"{path} is larger than {_LARGEST_FILE} bytes, so it cannot be loaded.")
        if file.suffix.lower() in _MEDIA:
            (media_type, opening), content = _MEDIA[file.suffix.lower()], file.read_bytes()
            if not content.startswith(opening):  # such as a Git LFS pointer, which would spoil every later request
                raise ToolError(f"{path} is not really {media_type}, so it cannot be loaded.")
            return Media.from_bytes(content, media_type, file.name)
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8 text, so it cannot be loaded.") from None

    def _find(self, path: str) -> Path | None:
        """Links are followed first, so that neither they nor `..` lead out, or to a hidden file such as .env."""
        try:
            file = (self.folder / path.replace("\\", "/")).resolve()
            is_hidden = any(part.startswith(".") for part in file.relative_to(self.folder).parts)
            return file if file.is_file() and not is_hidden else None
        except (ValueError, OSError, RuntimeError):
            return None


class Skills(FunctionTool[..., str | Media]):
    """The tool `load_skill`, for the skills in `paths`. Each path is a skill's folder, or a folder of those."""

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        if not paths:
            raise ValueError("Skills needs at least one folder.")
        self.skills: dict[str, Skill] = {}
        for skill in (Skill.read(folder) for path in paths for folder in _folders(path)):
            if (other := self.skills.setdefault(skill.name, skill)).folder != skill.folder:
                raise ValueError(
                    f"Two skills are named {skill.name!r}, in {other.folder} and {skill.folder}; keep one."
                )
        listing = "".join(f"\n- {skill.name}: {skill.description}" for skill in self.skills.values())
        description = f"Before a task that one of these skills covers, load it and follow its instructions.{listing}"
        super().__init__(self._load, "load_skill", description)

    def _load(self, name: str, file: str = "") -> str | Media:
        """A skill's instructions, or one of its files.

        Args:
            name: The skill.
            file: Leave it out to get the instructions. Then, to read a file that they mention, its path in the skill.
        """
        skill = self.skills.get(name)
        if skill is None:
            raise ToolError(f"There is no skill {name!r}. The skills are: {', '.join(self.skills)}.")
        if file:
            return skill.open(file)
        files = "\n".join(itertools.islice(skill.files(), _MOST_LISTED))
        return skill.instructions + (f"\n\nFiles of this skill:\n{files}" if files else "")


def _folders(path: str | os.PathLike[str]) -> list[Path]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"A skills folder must be a path, not {type(path).__name__}; write Skills(first, second).")
    root = Path(os.path.abspath(os.path.expanduser(path)))
    root = root.parent if root.name == _ENTRY else root
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder; pass a skill's folder, or a folder of those.")
    if (root / _ENTRY).is_file():
        return [root]
    folders = sorted({file.parent for file in root.glob("*/*") if file.name.upper() == _ENTRY.upper()})
    for folder in folders:
        if not (folder / _ENTRY).is_file():
            raise ValueError(f"{folder} is not a valid skill: its file must be named {_ENTRY}, in that case.")
    if not folders:
        raise ValueError(f"{root} holds no skill; a skill is a folder with a file named {_ENTRY}.")
    return folders


def _split(text: str) -> tuple[dict[str, Any], str]:
    try:
        import yaml
    except ImportError:
        raise missing_extra("skills", "Skills") from None

    match = _FRONT_MATTER.match(text)
    if not match:
        raise ValueError("it must begin with a name and a description between two lines of ---")
    try:
        fields = yaml.load(match[1], yaml.BaseLoader)  # builds only strings, lists and dicts: `name: 2048` is text
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = text.count("\n", 0, match.start(1)) + 1 + (mark.line if mark else 0)
        raise ValueError(f"line {line} is not valid YAML; put quotes round a value that holds a colon") from None
    return fields if isinstance(fields, dict) else {}, match[2]


def _name(fields: dict[str, Any], folder: Path) -> str:
    name = fields.get("name")
    if not name or not isinstance(name, str):
        raise ValueError(f"it has no name; add the line 'name: {folder.name}'")
    if len(name) > _LONGEST_NAME or name != name.lower() or not all(part.isalnum() for part in name.split("-")):
        raise ValueError(
            f"its name {name!r} must be up to {_LONGEST_NAME} lower-case letters, digits and single hyphens"
        )
    if name != folder.name:
        raise ValueError(f"its name {name!r} is not its folder's; rename one of them")
    return name


def _description(fields: dict[str, Any]) -> str:
    description = fields.get("description")
    if not isinstance(description, str) or not 0 < len(description.strip()) <= _LONGEST_DESCRIPTION:
        raise ValueError(f"it needs a description of 1 to {_LONGEST_DESCRIPTION} characters that says when to use it")
    return " ".join(description.split())
