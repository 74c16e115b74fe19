"""Which code a run was made of. It imports little, since every launcher needs it."""

import os
import re
from pathlib import Path

from tine import git
from tine.objects.codec import escape_surrogates
from tine.objects.ids import Id
from tine.objects.model import Checkout, Manifest


def checkout_of(folder: Path) -> Checkout | None:
    top, commit = git.top(folder), git.commit(folder)
    if not (top and commit):
        return None
    return Checkout(commit, git.is_dirty(folder), escape_surrogates(os.path.relpath(folder, top)))


def used_files(manifest: Manifest) -> dict[str, Id]:
    """Return the modules, and the files that a replay reads live. A script that a package installed is neither."""
    own_changes = {*manifest.before, *(made.partition(" ")[2] for made in manifest.made)}
    modules = {name: hash_ for name, hash_ in manifest.code.items() if not is_installed_script(name)}
    return {name: hash_ for name, hash_ in manifest.files.items() if name not in own_changes} | modules


def is_installed_script(name: str) -> bool:
    is_in_an_environment = os.path.isabs(name) or "env" in os.path.dirname(name)
    return bool(is_in_an_environment and re.search(r"/bin/[\w-]+$", name))


def is_dotenv(name: str) -> bool:
    return bool(re.fullmatch(r"\.env(\..*)?", os.path.basename(name)))
