"""The commit that a harness's folder is at. A coding agent tells its model the log and the status."""

from pathlib import Path

from tine import git


def rewind(copy: Path, commit: str) -> None:
    """Put a copy's own repository back to a commit, if it has that. The files stay as they are."""
    own = copy / ".git"
    is_own = own.is_dir() and not any(path.is_symlink() or path.name == "commondir" for path in (own, *own.iterdir()))
    if is_own and git.is_id(commit) and git.commit(copy) != commit and git.commit(copy, commit) == commit:
        git.ask(copy, f"--git-dir={own}", "update-ref", "HEAD", commit)
        git.ask(copy, f"--git-dir={own}", "read-tree", commit)
