"""Write the reader's edition into a directory, without replacing any notebook that the reader has edited."""

import argparse
import json
from hashlib import sha256
from pathlib import Path

import nbformat

from book._ext.edition import build_edition

ROOT = Path(__file__).resolve().parents[1]


def hash_sources(notebook: dict) -> str:
    """Hash only the cells' sources, because JupyterLab also saves a notebook that was only opened or run."""
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in notebook["cells"]]
    return sha256(repr(cells).encode()).hexdigest()


def is_unedited(path: Path, original_hash: str | None) -> bool:
    try:
        return hash_sources(json.loads(path.read_text("utf8"))) == original_hash
    except (ValueError, KeyError, TypeError):  # a file that is not a valid notebook is preserved too
        return False


def write_notebooks(notebooks: dict[str, nbformat.NotebookNode], output_directory: Path) -> list[str]:
    """Write the notebooks that are missing, or outdated and unedited. Return those outdated and edited."""
    output_directory.mkdir(parents=True, exist_ok=True)
    manifest_path = output_directory / ".handed-out.json"
    manifest = json.loads(manifest_path.read_text("utf8")) if manifest_path.exists() else {}
    skipped_filenames = []
    for filename, notebook in notebooks.items():
        path, latest_hash = output_directory / filename, hash_sources(notebook)
        if path.exists() and latest_hash == manifest.get(filename):
            continue
        if path.exists() and not is_unedited(path, manifest.get(filename)):
            skipped_filenames.append(filename)
        else:
            nbformat.write(notebook, path)
            manifest[filename] = latest_hash
    manifest_path.write_text(json.dumps(manifest, indent=1), "utf8")
    return skipped_filenames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", nargs="?", type=Path, default=ROOT / "notebooks")
    output_directory = parser.parse_args().output_directory
    for filename in write_notebooks(build_edition(ROOT), output_directory):
        print(f"Kept your {output_directory / filename}. The book's has changed: rename yours to get it.")


if __name__ == "__main__":
    main()
