"""Write the kit: a zip archive from which a reader who has only Python can run the book."""

from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import acbook
import nbformat

KIT_NAME = "acbook-kit"
TOP_LEVEL_FILES = ["book/_kit/README.md", "book/_kit/start.py", "pyproject.toml", "requirements.txt"]


def write_kit(root: Path, notebooks: dict[str, nbformat.NotebookNode], output_directory: Path) -> None:
    package = Path(acbook.__file__).parent
    with ZipFile(output_directory / f"{KIT_NAME}.zip", "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in map(root.joinpath, TOP_LEVEL_FILES):
            archive.write(path, f"{KIT_NAME}/{path.name}")
        for path in sorted(package.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, f"{KIT_NAME}/acbook/{path.relative_to(package).as_posix()}")
        for filename, notebook in notebooks.items():
            archive.writestr(f"{KIT_NAME}/notebooks/{filename}", nbformat.writes(notebook))
