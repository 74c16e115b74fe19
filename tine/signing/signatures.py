"""What tine signs about a run, and how a signature is kept beside it."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec

from tine.errors import IntegrityError, TineError
from tine.objects.codec import decode, encode
from tine.objects.ids import Id, blob_id, short
from tine.objects.model import Note
from tine.signing.envelopes import Envelope, Seal, Statement, Subject, enveloped, opened, respelled, seal
from tine.signing.keys import KeyPath, PrivateKey
from tine.signing.verification import Signature
from tine.store.notes import add_note, notes_of
from tine.store.source import ObjectSource
from tine.version import __version__

RUN, REPLAY = "urn:tine:run:1", "urn:tine:replay:1"
_KINDS = {RUN: "signature", REPLAY: "attestation"}
_remembered = cache(PrivateKey)


def run_statement(source: ObjectSource, id_: Id) -> Statement:
    """Return the statement about a run. It is the same for every signer, so one envelope holds all signatures."""
    run = source.run(id_)
    return Statement([_subject(source, id_)], RUN, {"root": run.root, "size": len(run.steps) + 1, "status": run.status})


def replay_statement(
    source: ObjectSource,
    id_: Id,
    root: Id,
    steps: int,
    code: Mapping[str, Id],
    enforcement: str,
    origin: Mapping[str, object],
) -> Statement:
    """`code` has the hash of each module that the replay itself ran, and `origin` says of which commit."""
    facts = {"root": root, "size": steps + 1, "code": blob_id(encode(code)), "enforcement": enforcement}
    is_recorded = bool(code) and code.items() <= source.run(id_).manifest.code.items()
    named = {"modules": dict(code), "recorded_code": is_recorded, **origin}
    return Statement([_subject(source, id_)], REPLAY, facts | named | {"tine": __version__})


def signed_note(source: ObjectSource, id_: Id, statement: Statement, key: PrivateKey) -> Note:
    return _note(source, id_, statement, seal(statement, key))


def sign_in_passing(store: ObjectSource, id_: Id, key: KeyPath) -> None:
    """Sign the run of a program that records itself. If the key does not work, warn and leave the run unsigned."""
    try:
        add_note(store, signed_note(store, id_, run_statement(store, id_), _remembered(os.fspath(key))))
    except TineError as error:
        logging.getLogger("tine").warning("tine left run %s unsigned: %s", short(id_), error.message)


def envelope_of(note: Note) -> Envelope:
    return decode(encode(note.body), Envelope)


def joint_envelope(source: ObjectSource, id_: Id) -> Envelope | None:
    seals = [found for note in notes_of(source, id_, "signature") for found in envelope_of(note).signatures]
    return enveloped(run_statement(source, id_), seals) if seals else None


def check_note(source: ObjectSource, data: bytes, keys: Sequence[str]) -> list[Signature]:
    """Check a signature's note. Every byte of it follows from what was signed, so none can change unnoticed."""
    note = decode(data, Note)
    envelope = envelope_of(note)
    statement, signers = opened(envelope)
    about_it = statement.subject[0] == _subject(source, note.run)
    if not about_it or (note.kind == "signature" and statement != run_statement(source, note.run)):
        raise IntegrityError("it signs another run")
    if data != encode(_note(source, note.run, statement, respelled(envelope.signatures[0]))):
        raise IntegrityError("it holds more than was signed")
    return signatures_of(statement, signers, keys)


def signatures_of(statement: Statement, signers: Iterable[str], keys: Sequence[str]) -> list[Signature]:
    run = statement.subject[0].digest.get("tine")
    if run is None or statement.predicate_type not in _KINDS:
        raise IntegrityError("it is not a statement about a tine run")
    return [Signature(run, _KINDS[statement.predicate_type], key, key in keys, statement.predicate) for key in signers]


def _subject(source: ObjectSource, id_: Id) -> Subject:
    return Subject(f"run {id_}", {"tine": id_, "sha256": sha256(source.read("run", id_)).hexdigest()})


def _note(source: ObjectSource, id_: Id, statement: Statement, by: Seal) -> Note:
    """Make a signature's note. It takes its run's time, so that signing twice adds nothing."""
    body: dict[str, Any] = msgspec.to_builtins(enveloped(statement, [by]))
    return Note(id_, _KINDS.get(statement.predicate_type, ""), source.run(id_).created, body)
