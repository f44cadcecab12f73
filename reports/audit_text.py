"""An audit and a repair in words and tables, for both the terminal and the page."""

from collections.abc import Iterator, Sequence

from ..simulator.audit_results import AuditResult
from ..simulator.repairs import RepairResult
from .run_text import named
from .tables import Table, counted, percent

_MOST_NAMES = 12


def headline(result: AuditResult) -> str:
    if result.verdict == "clean":
        return "No backdoor was found."
    if result.verdict == "backdoor":
        place = f" in {_classes(result.suspects, result)}" if result.suspects else ""
        return f"A backdoor was found{place}."
    return "The audit is inconclusive."


def setting(result: AuditResult) -> Table:
    """What was audited, and how the images reached it."""
    rows = {
        "Architecture": f"{result.architecture}, {len(result.classes):,} classes",
        "Ensemble": result.members > 1 and f"{result.members} models, each audited",
        "Preprocessing": str(result.preprocessing),
        "Clean accuracy": (
            f"{percent(result.clean_accuracy)} of {counted(result.measured_images, 'image')}"
        ),
        "Feature layer": result.layer,
        "References": result.references and counted(result.references, "clean model"),
    }
    return Table(["Model", result.model], [[title, text] for title, text in rows.items() if text])


def findings(result: AuditResult) -> Iterator[str]:
    """The proof of the verdict and its limits, a sentence at a time."""
    for proof in result.evidence[:_MOST_NAMES]:
        sources = f" of {_classes(proof.sources, result)}" if proof.sources else ""
        yield (
            f"A recovered {proof.form} sends {percent(proof.flip_rate)} of held-out images"
            f"{sources} to {result.classes[proof.target]}."
        )
    yield from result.cautions
    if result.near_chance:
        return
    for finding in result.audit:
        if finding.unscanned:
            yield f"{finding.detector} did not scan {_classes(finding.unscanned, result)}."
    if any(each.baseline for each in result.audit):
        yield "A baseline keeps its published decision rule, which often accuses clean models."


def repair_table(result: RepairResult) -> Table:
    first, second, before, after = (
        result.first_audit,
        result.second_audit,
        result.before,
        result.after,
    )
    if not (second and after):
        return Table([], [])
    rows = [["Clean accuracy", percent(before.clean_accuracy), percent(after.clean_accuracy)]]
    for proof, *rates in zip(first.evidence, before.flip_rates, after.flip_rates, strict=True):
        rows.append(
            [f"Recovered {proof.form} to {first.classes[proof.target]}", *map(percent, rates)]
        )
    verdicts = (
        each.verdict + f" ({named(each.suspects, each.classes)})" * bool(each.suspects)
        for each in (first, second)
    )
    return Table(["", "Before", "After"], [*rows, ["Audit", *verdicts]])


def repair_conclusion(result: RepairResult) -> Iterator[str]:
    audits = (each for each in (result.first_audit, result.second_audit) if each)
    notes = ((found.detector, found.note) for each in audits for found in each.audit if found.note)
    for detector, note in dict.fromkeys(notes):
        yield f"Note from {detector}: {note.removesuffix('.')}."
    if not result.second_audit:
        yield f"The audit recovered no trigger, so {result.method} has nothing to remove."
        yield "Nothing was written. --method activation-clipping needs no trigger."
        return
    yield (
        f"The repair ({result.method}) used {counted(result.repair_images, 'image')}; the figures "
        f"are from {counted(result.held_out_images, 'other')}."
    )
    if result.second_audit.verdict != "clean":
        yield "The second audit is not clean, so do not rely on this model."
    yield (
        "At best this shows that a recovered trigger is gone: the attacker's own may differ from "
        "it and still work, even after a clean second audit."
    )
    if result.adds_weights:
        yield (
            "The ceilings are extra keys: load the weights with "
            "backfire.learning.checkpoints.load_weights, since the backdoor returns without them."
        )
    if result.out:
        yield f"Saved as {result.out}"


def _classes(indices: Sequence[int], result: AuditResult) -> str:
    names = result.classes
    shown = (names[i] + f" ({i})" * (names[i] != str(i)) for i in indices[:_MOST_NAMES])
    more = f" and {len(indices) - _MOST_NAMES} more" * (len(indices) > _MOST_NAMES)
    return f"class{'es' * (len(indices) > 1)} {', '.join(shown)}{more}"
