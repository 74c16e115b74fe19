"""`verify`, `sign` and `prove`, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tine.report.text import bold, counted, dim, indented, labelled, one_line, run_id
from tine.signing.verification import Disclosure, Signature, Verification

_ALONE = {
    "proof": "this step belongs to the root below",
    "signature": "the envelope alone; verify the run to check its bytes",
    "attestation": "the envelope alone",
}


def document(result: Verification) -> dict[str, Any]:
    return {name: getattr(result, name) for name in ("ok", "intact", "signed", "trusted", "of")} | {
        "runs": [{"run": run} for run in result.runs],
        "objects": result.objects,
        "erased": result.erased,
        "problems": result.problems,
        "signatures": [*map(asdict, result.signatures)],
        "disclosure": result.disclosure and asdict(result.disclosure),
    }


def lines(result: Verification) -> Iterator[str]:
    """Yield all but the first problem, which the error line gives."""
    if not result.intact:
        yield from (f"{bold('damaged', 'red')}: {one_line(problem)}" for problem in result.problems[1:])
        return
    read = f"{counted(len(result.runs), 'run')}, {counted(result.objects, 'object')}, {result.bytes_read:,} bytes"
    yield f"{bold('intact', 'green')}: {_ALONE.get(result.of, read)}"
    if result.erased:
        yield labelled("erased", bold(erasure(result), "yellow"))
    for found in result.signatures:
        yield from signature(found)
    if not result.signed and (result.signatures or len(result.runs) <= 1):
        yield labelled("unsigned", "anybody could have made " + ("this" if len(result.runs) <= 1 else "some of it"))
    if result.disclosure:
        yield from disclosure(result.disclosure)


def erasure(result: Verification) -> str:
    return f"{counted(result.erased, 'payload')}, by a note that no signature covers"


def signature(found: Signature) -> Iterator[str]:
    trust = bold("trusted", "green") if found.trusted else bold("not trusted", "yellow") + dim(" (give it with --key)")
    label = "signed" if found.kind == "signature" else "replayed"
    yield labelled(label, f"{run_id(one_line(found.run))} by key {found.key[:16]}: {trust}")
    if found.kind == "attestation":
        for name, claim in (("root", "root"), ("code", "code"), ("confined", "enforcement")):
            yield "  " + labelled(name, one_line(found.claims.get(claim)))
        if "recorded_code" in found.claims:
            yield "  " + labelled("modules", "as recorded" if found.claims["recorded_code"] else "not as recorded")
        if commit := found.claims.get("commit"):
            yield "  " + labelled("commit", one_line(commit) + (", with changes" if found.claims.get("dirty") else ""))


def disclosure(step: Disclosure) -> Iterator[str]:
    yield labelled("root", step.root)
    yield labelled("step", one_line(f"{step.step}, {step.kind}: {step.method} {step.target}"))
    for label, facts, body in (("request", "", step.input), ("answer", step.error or step.status, step.output)):
        yield labelled(label, one_line(facts))
        yield from indented(body, 4) if body else ()
