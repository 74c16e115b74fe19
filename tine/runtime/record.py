"""`record`: runs a command for real, and seals what it saw."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tine.engine.events import Begun
from tine.engine.loose_keys import Volatile
from tine.engine.plan import Plan
from tine.objects.codec import escape_surrogates
from tine.objects.ids import Id
from tine.objects.model import CURRENT_RULES, Harness, Identity, Manifest, RunRecord
from tine.privacy.credentials import Credentials
from tine.privacy.identities import storable
from tine.runtime import launcher
from tine.runtime.code.checkout import checkout_of
from tine.runtime.launcher import Launch, Stream, journalled, run_to_end, scratch_folder
from tine.runtime.planting import check_command
from tine.store.store import Store, check_ref, now


def record(
    store: Store,
    plan: Plan,
    command: Sequence[str],
    name: str | None,
    app: str | None,
    stdout: Stream,
    harness: Harness | None = None,
    identity: Identity | None = None,
) -> Id:
    """Record a command, and return the id of the run. With `harness`, it is recorded through the proxy."""
    check_command(command, planted=harness is None)
    launcher.check_program(command[0])
    if name is not None:
        check_ref(name)
    own_seed = os.environ.get("PYTHONHASHSEED", "")
    seed = store.hash_seed()
    credentials = Credentials(os.environ, plan.secrets)
    if plan.redact:  # A wrong rule or hook is refused here, before anything runs.
        from tine.privacy.redaction import Redactor

        credentials.redactor = Redactor(plan.redact)
    scrubbed = [escape_surrogates(word) for word in credentials.command(command)]
    manifest = Manifest(scrubbed, rules=CURRENT_RULES, read_only=plan.read_only, secrets=plan.secrets)
    manifest = replace(manifest, checkout=checkout_of(Path.cwd()))
    header = RunRecord("interrupted", now(), manifest, app=app, identity=identity and storable(identity, credentials))
    launch = Launch(command, Path.cwd(), os.environ, int(own_seed) if own_seed.isdigit() else seed, stdout=stdout)
    with scratch_folder() as scratch, journalled(store.journals, Begun(header, "record", name)) as journal:
        if harness:
            from tine.runtime.harness import program

            Volatile(harness.volatile)  # A malformed rule is refused now, and not at the first replay.
            return program.record(plan, journal, command, harness, stdout).seal(store)
        return run_to_end(replace(plan, scratch=scratch), launch, journal).seal(store)
